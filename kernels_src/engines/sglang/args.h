// Tasks (see cuda/runtime/for_each_item.cuh) that translate between SGLang's tensors and those of a
// verification, for its plugin. The outputs are contiguous, and an optional one may be null.
#pragma once

#include <variant>

#include "core/history.h"
#include "core/launch.h"
#include "core/narrow.h"
#include "core/views.h"
#include "rules/edits.h"

namespace specdec {

// An item is a request. Turns links to first children and next siblings into parents.
struct SglangParents {
  int nodes;
  Ids next_child, next_sibling;
  int32_t* parents;  // [B, N]

  template <class Lanes>
  SPECDEC_INLINE void apply(int64_t request) const {
    int32_t* own = parents + request * nodes;
    Lanes::each(nodes, [&](int n) { own[n] = kNone; });
    Lanes::each(nodes, [&](int parent) {
      int64_t child = next_child.get(request, parent);
      for (int turn = 0; turn < nodes && uint64_t(child) < uint64_t(nodes); ++turn) {
        own[child] = parent;
        child = next_sibling.get(request, child);
      }
    });
  }
};

// An item is a tile of a request's vocabulary. Turns SGLang's dense counts into a history of the
// batch, and gathers the settings of its penalties. SGLang's tables stay the only lasting state.
struct SglangPenalties {
  Ids requests, indices;  // of the penalised requests: their places in the batch and in the tables
  int penalised;
  int64_t capacity, batch;
  int vocabulary_size, stop_count;
  const int32_t *counts, *lengths;  // [capacity, V] and [capacity]
  const int32_t* parameters;        // [4, capacity]: frequency, presence, repetition, least length
  const int64_t* stop_ids;          // [capacity, S]

  History history;
  int32_t* settings;  // [4, B], like `parameters` but with the tokens that are still missing
  int32_t* stops;     // [B, S]

  template <class Lanes>
  SPECDEC_INLINE void apply(int64_t item) const {
    const int64_t request = item / history.tile_count;
    const int tile = int(item % history.tile_count);
    const int found =
        Lanes::first(0, penalised, [&](int i) { return requests.get(i, 0) == request; });
    int64_t index = found == kNone ? kNone : indices.get(found, 0);
    if (index >= capacity) index = kNone;
    history.of_slot(request).fill_tile<Lanes>(tile, vocabulary_size, [&](int token) {
      return Seen::of(index < 0 ? 0 : counts[index * vocabulary_size + token], false);
    });
    if (tile == 0) gather_settings<Lanes>(request, index);
  }

 private:
  template <class Lanes>
  SPECDEC_INLINE void gather_settings(int64_t request, int64_t index) const {
    const int missing =
        index < 0 ? 0 : greater(parameters[3 * capacity + index] - lengths[index], 0);
    Lanes::each(4, [&](int row) {
      const int32_t off = row == 2 ? bit_cast<int32_t>(1.f) : 0;
      const int32_t bits = index < 0 ? off : parameters[row * capacity + index];
      // A repetition penalty that has underflowed becomes the least positive float.
      settings[row * batch + request] = row == 3 ? missing : row == 2 ? greater(bits, 1) : bits;
    });
    Lanes::each(stop_count, [&](int i) {
      const int64_t token = missing ? stop_ids[index * stop_count + i] : kNone;
      stops[request * stop_count + i] = token < vocabulary_size ? int32_t(token) : kNone;
    });
  }
};

// An item is a tile of a row of draft logits. Applies the penalties to it in place.
struct SglangDraftRows {
  // SGLang moves its tables when they grow, so a CUDA graph has to look up where they are.
  struct Tables {
    const int32_t* counts;
    const float* parameters;
    int64_t capacity, vocabulary_size;
  };

  Rows logits;
  int rows;            // per request
  IdLists ids;         // null unless the rows are lists
  Ids target_ids;      // null unless the drafter has a smaller vocabulary
  Ids slots, indices;  // the second are those in the tables, by slot
  int64_t slot_count;
  const Tables* tables;
  Ids drafts;  // of the step so far
  int draft_count;
  Ids positions;  // if given, each is advanced

  template <class Lanes>
  SPECDEC_INLINE void apply(int64_t item) const {
    const uint32_t tiles = tile_count(logits.first.size), number = uint32_t(item) / tiles;
    const int first = uint32_t(item) % tiles * kTileSize, row = number % rows,
              request = number / rows;
    const Tables own = *tables;
    Lanes::each(positions.data && first == 0 && row == 0,
                [&](int) { positions.set(request, 0, positions.get(request, 0) + 1); });
    const int64_t slot = own.capacity ? slots.get(request, 0) : kNone;
    const int64_t index = uint64_t(slot) < uint64_t(slot_count) ? indices.get(slot, 0) : kNone;
    if (uint64_t(index) >= uint64_t(own.capacity)) return;

    const auto parameter = [&](int n) { return own.parameters[n * own.capacity + index]; };
    const float repetition = fmaxf(parameter(2), FLT_MIN);
    const Penalties penalties{repetition, exact_reciprocal(repetition), parameter(1), parameter(0)};
    const Row target = logits.at(request, row);
    struct Counted {
      int64_t token;
      int count;
    };
    const auto count_at = [&](int place) {
      int64_t token = ids.entries.data ? ids.at(request, row).get(0, first + place) : first + place;
      if (target_ids.data && token >= 0) token = target_ids.get(token, 0);
      const bool exists = uint64_t(token) < uint64_t(own.vocabulary_size);
      return Counted{token, exists ? own.counts[index * own.vocabulary_size + token] : 0};
    };
    Lanes::gather(lesser(kTileSize, target.size - first), count_at, [&](int place, Counted seen) {
      for (int n = 0; n < draft_count; ++n) seen.count += drafts.get(request, n) == seen.token;
      if (seen.count == 0) return;
      const float logit =
          penalties.apply(target.logit(first + place), {0}, seen.count, Convention::kSglang);
      store_narrowed(target, first + place, logit);
    });
  }
};

// The result of a verification, and the count of flagged requests with all their flags.
struct SglangResult {
  int nodes;
  const int32_t *tokens, *accepted, *emitted, *status;
  int32_t* faults;  // [2]
  int top;          // the length of each node's list of its likeliest tokens, or 0
  int32_t* top_ids;
  float* top_logprobs;

  // A run that ends with a stop token has no bonus token, so its last draft stands in for one.
  SPECDEC_INLINE int accepted_drafts(int64_t request) const {
    return emitted ? emitted[request] - 1 : accepted[request];
  }

  // The first item does this for the whole batch, so that no two write the same memory.
  template <class Lanes>
  SPECDEC_INLINE void count_faults(int64_t item, int requests) const {
    if (item > 0) return;
    const auto next = [&](int from) {
      return Lanes::first(from, requests, [&](int i) { return status[i] != 0; });
    };
    for (int i = next(0); i != kNone; i = next(i + 1))
      Lanes::each(1, [&](int) { faults[0] += 1, faults[1] |= status[i]; });
  }

  // SGLang decodes every id, and JSON has no infinity. So where too few tokens are possible, a list
  // goes on with the lowest ids that it lacks, at the lowest finite value.
  template <class Lanes>
  SPECDEC_INLINE void complete_lists(int64_t request) const {
    Lanes::each(top > 0 ? nodes : 0, [&](int node) {
      int32_t* ids = top_ids + (request * nodes + node) * top;
      float* values = top_logprobs + (request * nodes + node) * top;
      int listed = top;
      for (int i = top - 1; i >= 0 && values[i] == -INFINITY; --i)
        values[i] = -FLT_MAX, listed -= ids[i] < 0;
      for (int id = 0, place = listed; place < top; ++id) {
        bool is_listed = false;
        for (int i = 0; i < listed; ++i) is_listed |= ids[i] == id;
        if (!is_listed) ids[place++] = id;
      }
    });
  }
};

// An item is a request. Writes what `eagle_sample` returns.
struct SglangTreeOutputs {
  SglangResult result;
  int requests, depths;
  const int32_t* path;  // null for a chain
  int32_t* predict;     // [B * N]: the token after each node of the path, and elsewhere 0
  int32_t* rows;        // [B, depths]: the rows of the path, then -1
  int32_t* lengths;     // [B]

  template <class Lanes>
  SPECDEC_INLINE void apply(int64_t request) const {
    const int64_t base = request * result.nodes;
    const int length = lesser(result.accepted_drafts(request) + 1, depths);
    Lanes::each(result.nodes, [&](int n) { predict[base + n] = 0; });
    Lanes::each(depths, [&](int depth) {
      const int64_t row = depth >= length ? kNone : base + (path ? path[base + depth] : depth);
      rows[request * depths + depth] = int32_t(row);
      if (row >= 0) predict[row] = result.tokens[base + depth];
      if (depth == 0) lengths[request] = length;
    });
    result.complete_lists<Lanes>(request);
    result.count_faults<Lanes>(request, requests);
  }
};

// An item is a request. Writes what DFlash and DSpark need to know about a block.
struct SglangBlockOutputs {
  SglangResult result;
  int requests;
  Ids most_tokens;    // if given, how many tokens each request may emit
  int32_t* accepted;  // [B]
  int64_t* bonus;     // [B]
  int32_t* trimmed;   // [B]: the accepted drafts that `most_tokens` has cut off

  template <class Lanes>
  SPECDEC_INLINE void apply(int64_t request) const {
    Lanes::each(1, [&](int) {
      const int all = result.accepted_drafts(request);
      const int64_t most = most_tokens.data ? most_tokens.get(request, 0) - 1 : all;
      const int kept = int(greater<int64_t>(lesser<int64_t>(all, most), 0));
      accepted[request] = kept, trimmed[request] = all - kept;
      bonus[request] = result.tokens[request * result.nodes + kept];
    });
    result.complete_lists<Lanes>(request);
    result.count_faults<Lanes>(request, requests);
  }
};

using SglangTask = std::variant<SglangParents, SglangPenalties, SglangDraftRows, SglangTreeOutputs,
                                SglangBlockOutputs>;

void run(const SglangTask& task, int64_t items, const Launch& launch);

}  // namespace specdec
