// Reduces a row in one fixed order, whichever blocks and warps did the reading.
//
// One warp folds a stripe's tiles in turn into a summary; the summaries meet in a table; whoever
// needs the row's totals folds the table.
#pragma once

#include "cuda/tiles/packed_tile.cuh"

namespace specdec::cuda {

struct alignas(16) Summary {
  float max;
  float mass;    // the total weight, relative to `max`
  int index;     // in an argmax the first token at `max`, and in a draw a `Winners`
  float second;  // as in `StripeStats`; in one lane's share, that lane's largest logit
};

// The lanes that won a stripe's races. Only the kernels with filters run the backup race.
struct Winners {
  SPECDEC_INLINE static int pack(int stripe, int lane, int backup_lane) {
    return (stripe * kLanes + lane) | backup_lane << 16;
  }

  // Both as stripe * kLanes + lane.
  SPECDEC_INLINE static int first(int packed) { return packed & 0xffff; }
  SPECDEC_INLINE static int backup(int packed) { return (first(packed) & -kLanes) | packed >> 16; }
};

// Unlike `weight`, gives 0 and not NaN where everything so far is -inf.
SPECDEC_INLINE float partial_weight(float logit, float max, float scale) {
  return weight(logit, fmaxf(max, -FLT_MAX), scale);
}

// This lane's weight in a tile whose largest logit is `max`.
template <class Tile>
SPECDEC_INLINE float weigh_tile(const Tile& tile, float max, float scale) {
  return sum_values<kLaneSize>([&](int place) { return partial_weight(tile[place], max, scale); });
}

// The same, and its weight in only some places.
struct Weights {
  float all, some;
};

template <class Tile>
SPECDEC_INLINE Weights weigh_tile(const Tile& tile, float max, float scale, uint32_t places) {
  const auto weights = [&](int place) {
    const float own = partial_weight(tile[place], max, scale);
    return Weights{own, places >> place & 1 ? own : 0.f};
  };
  return fold_values<kLaneSize>(
      weights, [](Weights a, Weights b) { return Weights{a.all + b.all, a.some + b.some}; });
}

// This lane's first token with that logit, or a number past every token.
template <int kRun = kRunSize, class Tile>
SPECDEC_INLINE int first_token_at(const Tile& tile, float logit, int tile_index) {
  const int place = tile.first_place_of(logit);
  return place < kLaneSize ? token_at<kRun>(tile_index, lane_id(), place) : kMaxVocabulary;
}

// One lane's shares of two tiles, `a` being the earlier.
SPECDEC_INLINE Summary merge(const Summary& a, const Summary& b, float scale) {
  const float max = max_or_nan(a.max, b.max);
  const float mass =
      fmaf(a.mass, partial_weight(a.max, max, scale), b.mass * partial_weight(b.max, max, scale));
  return {max, mass, b.max > a.max ? b.index : a.index, fmaxf(a.second, b.second)};
}

// From the lanes' shares of a stripe, its `StripeStats::second`.
SPECDEC_INLINE float second_largest(const Summary& share) {
  return warp_max(share.second < share.max ? share.second : -INFINITY);
}

// From the lanes' shares of a stripe to the whole, without a draw.
SPECDEC_INLINE Summary across_lanes(const Summary& share, bool weighs, bool argmax) {
  return {share.max, weighs ? warp_sum(share.mass) : 0.f,
          argmax ? __reduce_min_sync(kAllLanes, share.index) : 0};
}

// A warp's view of a table of summaries. Lane l looks after stripes l, l + 32 and so on.
// Unless `kScaled`, all their maxima are known to be 0. With `kHolds`, it reads the table only
// once, into registers.
template <int kCount, bool kScaled = true, bool kHolds = false>
class Table {
 public:
  static constexpr int kEach = kCount / kLanes;

  SPECDEC_INLINE Table(const Summary* summaries, int count)
      : Table(summaries, count, kHolds ? lane_here() : lane_id()) {
#pragma unroll
    for (int i = 0; kHolds && i < kEach; ++i)
      held_[i] = i * kLanes < left_ ? own_[i * kLanes] : Summary{-INFINITY, 0.f, INT32_MAX};
    max_ = kScaled ? warp_max(max_values<kEach>([&](int i) { return part(i).max; })) : 0.f;
  }

  SPECDEC_INLINE float max() const { return max_; }

  SPECDEC_INLINE int argmax() const {
    int first = INT32_MAX;
#pragma unroll
    for (int i = 0; i < kEach; ++i) first = min(first, part(i).max == max_ ? part(i).index : first);
    return __reduce_min_sync(kAllLanes, first);
  }

  SPECDEC_INLINE float mass(float scale) const {
    return warp_sum(sum_values<kEach>([&](int i) { return mass_of(i, scale); }));
  }

  SPECDEC_INLINE Summary whole(float scale) const {
    return scale > 0.f ? Summary{max_, mass(scale), -1} : Summary{max_, 1.f, argmax()};
  }

  // The stripe that wins and its lane, as in `Winners`, or -1 if none has any weight.
  SPECDEC_INLINE int race(float scale, const float (&boosts)[kEach]) const {
    ArgMax fastest;
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      fastest.enter(Winners::first(part(i).index), mass_of(i, scale) * boosts[i]);
    return fastest.warp_winner();
  }

 private:
  SPECDEC_INLINE Table(const Summary* summaries, int count, int lane)
      : own_(summaries + lane), left_(count - lane) {}

  SPECDEC_INLINE Summary part(int i) const {
    if (kHolds) return held_[i];
    const Summary& stored = own_[i * kLanes];
    const bool exists = i * kLanes < left_;
    return {exists ? stored.max : -INFINITY, exists ? stored.mass : 0.f,
            exists ? stored.index : INT32_MAX};
  }

  SPECDEC_INLINE float mass_of(int i, float scale) const {
    return part(i).mass * (kScaled ? partial_weight(part(i).max, max_, scale) : 1.f);
  }

  const Summary* own_;
  int left_;
  Summary held_[kEach];
  float max_;
};

}  // namespace specdec::cuda
