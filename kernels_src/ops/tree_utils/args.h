// The bookkeeping around a tree's verification, as tasks (see cuda/runtime/for_each_item.cuh).
// Outputs are contiguous, and an optional one may be null.
#pragma once

#include <variant>

#include "core/launch.h"
#include "core/views.h"
#include "rules/tree.h"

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

using TreeTask = std::variant<Ancestry, Compaction, Extraction>;

void run(const TreeTask& task, int64_t items, const Launch& launch);

}  // namespace specdec
