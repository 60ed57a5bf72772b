// The bookkeeping around a tree's verification. Each step is applied to a number of independent
// items, one CPU thread or one warp to an item. Outputs are contiguous, and may be null if
// optional.
#pragma once

#include "rules/tree.h"
#include "rules/views.h"

namespace specdec {

// An item is a node. A parent that does not precede its child counts as none.
struct Ancestry {
  int nodes;
  Ids parents;
  Setting start;
  int64_t* positions;  // [B, N]
  bool* mask;          // [B, N, N]
  uint32_t* bits;      // [B, N, ceil(N / 32)]

  template <class Lanes>
  SPECDEC_INLINE void apply(int64_t item) const {
    const int64_t request = item / nodes;
    const int words = (nodes + 31) / 32;
    if (mask) Lanes::each(nodes, [&](int n) { mask[item * nodes + n] = false; });
    if (bits) Lanes::each(words, [&](int word) { bits[item * words + word] = 0; });
    Lanes::each(1, [&](int) {
      int depth = 0;
      for (int64_t n = item % nodes;; ++depth) {
        if (mask) mask[item * nodes + n] = true;
        if (bits) bits[item * words + n / 32] |= 1u << n % 32;
        const int64_t parent = parents.get(request, n);
        if (parent < 0 || parent >= n) break;
        n = parent;
      }
      if (positions) positions[item] = start.at(request).load().integer() + depth;
    });
  }
};

// An item is a request.
struct Compaction {
  int nodes;
  Ids path, cu_rows;
  Setting start;
  int64_t *source, *destination;  // [B, N]
  int64_t* last_row;              // [B]

  template <class Lanes>
  SPECDEC_INLINE void apply(int64_t request) const {
    const int64_t root = start.at(request).load().integer();
    const int end =
        Lanes::first(1, nodes, [&](int d) { return uint64_t(path.get(request, d)) >= nodes; });
    const int length = end == kNone ? nodes : end;
    Lanes::each(nodes, [&](int depth) {
      const int64_t node = depth > 0 && depth < length ? path.get(request, depth) : 0;
      source[request * nodes + depth] = root + node;
      destination[request * nodes + depth] = root + (depth < length ? depth : 0);
      if (depth + 1 == length)
        last_row[request] = node + (cu_rows.data ? cu_rows.get(request, 0) : request * nodes);
    });
  }
};

// An item is a request. Copies the first `counts[i]` tokens of each row `rows[i]` to one layer's
// columns of a buffer, or nothing at all if an index is out of range.
struct Extraction {
  int layer, entries, source_rows, source_width, columns;
  Ids source;  // [B, row and rank]
  int64_t source_row_stride;
  Ids rows, counts, layer_starts;
  Ids buffer;
  int32_t* status;

  template <class Lanes>
  SPECDEC_INLINE void apply(int64_t request) const {
    const int64_t begin = layer_starts.get(layer, 0), end = layer_starts.get(layer + 1, 0);
    const int wild = Lanes::first(0, entries, [&](int i) {
      return uint64_t(rows.get(i, 0)) >= source_rows || uint64_t(counts.get(i, 0)) > source_width;
    });
    const auto count_of = [&](int i) { return counts.get(i, 0); };
    const bool valid = wild == kNone && 0 <= begin && begin <= end && end <= columns &&
                       Lanes::sum(entries, count_of) <= end - begin;
    Lanes::each(1, [&](int) { status[request] = valid ? 0 : kBadLayout; });
    int64_t column = begin;
    for (int i = 0; valid && i < entries; column += count_of(i++)) {
      Ids row = source;
      row.data += rows.get(i, 0) * source_row_stride;
      Lanes::each(int(count_of(i)),
                  [&](int rank) { buffer.set(request, column + rank, row.get(request, rank)); });
    }
  }
};

// An item is a node. Turns TensorRT-LLM's description of packed trees into that of `verify_tree`.
struct EagleInputs {
  int nodes, path_count, path_length;
  Ids draft_tokens, draft_lens, paths;  // paths: [B, place on a path]
  int64_t path_stride;
  int32_t *tokens, *parents, *first_paths;  // [B, N]
  int64_t* cu_rows;                         // [B + 1]

  template <class Lanes>
  SPECDEC_INLINE void apply(int64_t item) const {
    const int64_t request = item / nodes;
    const int node = int(item % nodes);
    const auto entry = [&](int path, int place) {
      Ids row = paths;
      row.data += path * path_stride;
      return row.get(request, place);
    };
    const int found = Lanes::first(0, path_count * path_length, [&](int i) {
      return entry(i / path_length, i % path_length) == node && entry(i / path_length, 0) >= 0;
    });
    const auto rows_of = [&](int b) { return draft_lens.get(b, 0) + 1; };
    const int64_t end = node == 0 ? Lanes::sum(int(request) + 1, rows_of) : 0;
    Lanes::each(1, [&](int) {
      const int path = greater(found, 0) / path_length, place = greater(found, 0) % path_length;
      const auto narrow = [](int64_t value) {
        return value == int32_t(value) ? int32_t(value) : INT32_MAX;
      };
      tokens[item] = node > 0 && found != kNone ? narrow(draft_tokens.get(request, node - 1)) : -1;
      parents[item] = place > 0 ? narrow(entry(path, place - 1)) : -1;
      first_paths[item] = path;
      if (node == 0) cu_rows[request + 1] = end;
      if (item == 0) cu_rows[0] = 0;
    });
  }
};

// An item is a request. Turns the result of `verify_tree` into TensorRT-LLM's seven outputs.
struct EagleOutputs {
  int nodes, path_length;
  const int32_t *tokens, *path, *accepted, *first_paths;
  const int64_t* cu_rows;
  int32_t *accepted_tokens, *counts, *best_paths, *last_tokens, *last_rows, *next_tokens,
      *next_lens;

  template <class Lanes>
  SPECDEC_INLINE void apply(int64_t request) const {
    const int64_t base = request * nodes;
    const int depth = lesser(accepted[request], path_length - 1), last = path[base + depth];
    Lanes::each(path_length, [&](int d) {
      accepted_tokens[request * path_length + d] = d <= depth ? tokens[base + d] : -1;
    });
    Lanes::each(nodes - 1, [&](int n) { next_tokens[request * (nodes - 1) + n] = -1; });
    Lanes::each(1, [&](int) {
      counts[request] = depth + 1;
      best_paths[request] = first_paths[base + last];
      last_tokens[request] = tokens[base + depth];
      last_rows[request] = int32_t(cu_rows[request] + last);
      next_lens[request] = 0;
    });
  }
};

}  // namespace specdec
