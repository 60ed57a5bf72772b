// The tasks (see cuda/runtime/for_each_item.cuh) of a verification whose vocabulary is divided
// among ranks. specdec_jit/_sharded does the communication.
#pragma once

#include <variant>

#include "ops/verify/verifier.h"

namespace specdec {

// The best token of one shard of one row, among those that are no NaN.
struct ShardBest {
  int64_t place;  // in the shard
  float logit;
  int has_nan;
};

// An item is a row. Packs what `torch.max` has found, and searches again where that is a NaN.
struct PackBests {
  Rows rows;  // of which a request has `nodes`
  int nodes;
  Row maxima;  // with an entry for each item, like `places`
  Ids places;
  ShardBest* bests;

  template <class Lanes>
  SPECDEC_INLINE void apply(int64_t item) const {
    ShardBest best{places.get(item, 0), maxima.logit(int(item)), false};
    if (best.logit != best.logit) {
      const Row row = rows.at(item / nodes, item % nodes);
      const auto logit_at = [&](int place) { return Mending{}.apply(row.logit(place)); };
      int key = INT32_MIN;
      Lanes::each(row.size,
                  [&](int i) { key = greater(key, Keys(Dtype::kFloat32).of(logit_at(i))); });
      const float logit = Keys(Dtype::kFloat32).value(Lanes::most(key));
      best = {Lanes::first(0, row.size, [&](int i) { return logit_at(i) == logit; }), logit, true};
    }
    Lanes::store(bests[item], best);
  }
};

// How to get from one shard to the next.
struct Shards {
  int count;
  int64_t width;   // in tokens
  int64_t stride;  // in bytes, between the `ShardBest` of a row
};

// The backend of rules/distributions.h for greedy requests. Each row of the target is the
// `ShardBest` of its first shard.
template <class OwnLanes>
struct BestOfShards {
  using Lanes = OwnLanes;
  static constexpr bool kTakesFixed = true, kTakesTrees = true, kTakesChains = true,
                        kTakesQ = false, kTakesLists = false, kMapsVocabulary = false,
                        kFilters = false, kEdits = false, kTakesNotes = false, kTakesMarks = false,
                        kAnyRule = false;
  static constexpr Rule kRule = Rule::kToken;

  Shards shards;
  DraftList* no_list = nullptr;

  SPECDEC_INLINE DraftList& draft_list() const { return *no_list; }
  SPECDEC_INLINE static Row as_compiled(const Row& row) { return row; }
  SPECDEC_INLINE static void start(const Pass&) {}

  SPECDEC_INLINE Reductions finish(const Pass& pass) const {
    Reduction best{-INFINITY, 1.f, 0};
    for (int shard = 0; shard < shards.count; ++shard) {
      const auto& own =
          *reinterpret_cast<const ShardBest*>(pass.p.row.data + shard * shards.stride);
      if (own.has_nan && !pass.p.mending.has_nan()) return {{NAN}};
      const float logit = pass.p.mending.apply(own.logit);
      if (logit > best.max) best = {logit, 1.f, int(shard * shards.width + own.place)};
    }
    return {best};
  }
};

// An item is a request of a greedy call.
struct GreedyWalk : VerifyArgs {
  Shards shards;
  Node* scratch;  // [B, N]

  template <class Lanes>
  SPECDEC_INLINE void apply(int64_t index) const {
    const Scratch own(scratch + index * nodes, nodes);
    Lanes::each(nodes, [&](int n) { read_node(*this, index, n, parents.data, own.nodes[n]); });
    const Span span = span_of(*this, index);
    const SettingValues values(StoredSettings{*this, index, span.slot}, settings_read(true, false));
    // Only the first lane's copy gets the flags, and that lane writes them.
    Request request(*this, index, span, values);
    BestOfShards<Lanes> passes{shards};
    Verifier verifier(*this, request, passes, own);
    verifier.check_drafts();
    while (!verifier.open(verifier.node()) || verifier.advance()) continue;
    verifier.write();
  }
};

// An item is a rank. Packs the rows of its share of a ragged batch, at the start of a space that
// has room for all the nodes of those requests.
struct RaggedShares : VerifyArgs {
  int64_t share;     // the requests of each rank but the last ones
  int64_t* sources;  // [B * N]: for each place, a row of the batch
  int64_t* starts;   // [ranks, share + 1]: each rank's `cu_rows`

  template <class Lanes>
  SPECDEC_INLINE void apply(int64_t rank) const {
    const int64_t first = rank * share;
    const int count = int(greater<int64_t>(lesser(share, requests - first), 0));
    int64_t *own_sources = sources + first * nodes, *own_starts = starts + rank * (share + 1);
    Lanes::each(count * nodes, [&](int place) { own_sources[place] = 0; });
    Lanes::each(1, [&](int) { own_starts[0] = 0; });
    Lanes::scan(
        count, [&](int i) { return span_of(*this, first + i).rows; },
        [&](int i, int64_t end) {
          const Span span = span_of(*this, first + i);
          own_starts[i + 1] = end;
          for (int n = 0; n < span.rows; ++n) own_sources[end - span.rows + n] = span.first_row + n;
        });
  }
};

using ShardTask = std::variant<PackBests, GreedyWalk, RaggedShares>;

void run(const ShardTask& task, int64_t items, const Launch& launch);

}  // namespace specdec
