// Tasks (see cuda/runtime/for_each_item.cuh) that translate between an engine's tensors and those
// of a verification, for the adapters in specdec_jit/compat.
#pragma once

#include <variant>

#include "core/launch.h"
#include "core/views.h"
#include "rules/tree.h"

namespace specdec {

// An item is a node. Turns TensorRT-LLM's description of packed trees into that of `verify_tree`.
struct EagleInputs {
  int requests, nodes, path_count, path_length;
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
    if (item == 0)
      Lanes::scan(requests, rows_of, [&](int b, int64_t end) { cu_rows[b + 1] = end; });
    Lanes::each(1, [&](int) {
      const int path = greater(found, 0) / path_length, place = greater(found, 0) % path_length;
      const auto narrow = [](int64_t value) {
        return value == int32_t(value) ? int32_t(value) : INT32_MAX;
      };
      tokens[item] = node > 0 && found != kNone ? narrow(draft_tokens.get(request, node - 1)) : -1;
      parents[item] = place > 0 ? narrow(entry(path, place - 1)) : -1;
      first_paths[item] = path;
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

// An item is a request. Gathers what `verify_chain` takes from vLLM's tensors by row and by slot.
struct VllmInputs {
  int drafts;
  int64_t rows, slots, cache_rows;
  Ids row_tokens, row_positions, cu_rows, request_slots, cache_row_of_slot;
  Setting slot_temperatures, slot_draft_temperatures, slot_seeds;
  int64_t* tokens;                           // [B, K]
  int64_t *seeds, *offsets, *draft_rows;     // [B]
  float *temperatures, *draft_temperatures;  // [B]

  template <class Lanes>
  SPECDEC_INLINE void apply(int64_t request) const {
    const int64_t first = cu_rows.get(request, 0), end = cu_rows.get(request + 1, 0);
    const int64_t slot = request_slots.get(request, 0);
    const bool has_rows = 0 <= first && first < end && end <= rows;
    const bool has_slot = uint64_t(slot) < uint64_t(slots);
    // Where the cache has no row for a request, its drafts cannot be judged.
    const int64_t row = has_slot && cache_row_of_slot.data ? cache_row_of_slot.get(slot, 0) : slot;
    const bool has_drafts = has_rows && has_slot && uint64_t(row) < uint64_t(cache_rows);
    Lanes::each(drafts + 1, [&](int j) {
      if (j < drafts) {
        const bool exists = has_drafts && first + j + 1 < end;
        tokens[request * drafts + j] = exists ? row_tokens.get(first + j + 1, 0) : -1;
        return;
      }
      const float temperature = has_slot ? slot_temperatures.at(slot).load().real() : 0.f;
      temperatures[request] = temperature > 0.f;  // the target's logits are divided by it already
      draft_temperatures[request] = has_slot ? slot_draft_temperatures.at(slot).load().real() : 0.f;
      seeds[request] = has_slot ? slot_seeds.at(slot).load().integer() : 0;
      offsets[request] = has_rows ? uint64_t(row_positions.get(first, 0)) + 1 : 0;
      draft_rows[request] = has_drafts ? row : 0;
    });
  }
};

// An item is a request. Turns the result of `verify_chain` into vLLM's.
struct VllmOutputs {
  int nodes;
  const int32_t *tokens, *accepted;
  int64_t* sampled;
  int32_t* counts;

  template <class Lanes>
  SPECDEC_INLINE void apply(int64_t request) const {
    Lanes::each(nodes, [&](int n) {
      sampled[request * nodes + n] = tokens[request * nodes + n];
      if (n == 0) counts[request] = accepted[request] + 1;
    });
  }
};

using AdapterTask = std::variant<EagleInputs, EagleOutputs, VllmInputs, VllmOutputs>;

void run(const AdapterTask& task, int64_t items, const Launch& launch);

}  // namespace specdec
