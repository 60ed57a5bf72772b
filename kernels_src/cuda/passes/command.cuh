// How the warps of a block divide the work of verification.
//
// Warp 0 leads: it runs the walk and orders passes. The other warps only read rows. So the walk's
// state and the tiles never compete for registers, and the leader has time to spare during a pass.
// The leaders of a team all get the same summaries, and so take the same steps without talking.
#pragma once

#include "cuda/passes/histogram.cuh"
#include "rules/request.h"

namespace specdec::cuda {

// What a kernel is built for. Code that a call cannot need costs it registers and time, even when
// it is branched around, so each common kind of call has a kernel without it.
enum Feature {
  kUsesQ = 1,
  kUsesOptions = 2,  // which include filters
  kUsesTrees = 4,
  kUsesBlockRule = 8,
  kUsesDraws = 16,
  kUsesFilters = 32,
};

template <int kFeatures>
struct Traits {
  static constexpr bool kTakesQ = kFeatures & kUsesQ, kTakesFixed = !kTakesQ;
  static constexpr bool kTakesTrees = kFeatures & kUsesTrees, kTakesChains = !kTakesTrees;
  static constexpr bool kOptions = kFeatures & kUsesOptions;  // then the rule is an argument
  static constexpr bool kFilters = kFeatures & (kUsesFilters | kUsesOptions);
  static constexpr bool kDrawsChildren = kFeatures & kUsesDraws;
  // Whether a pass may leave out the tokens of some siblings. Only then do orders carry them.
  static constexpr bool kSkipsSiblings = kDrawsChildren || (kTakesTrees && kTakesQ);
  static constexpr int kRegisters = kTakesQ || kFilters ? 64 : 56;
  static constexpr Rule kRule = kFeatures & kUsesBlockRule ? Rule::kBlock : Rule::kToken;
};

// A `Pass` without what is the same for the whole launch.
struct alignas(16) Command {
  const char* p;
  float p_scale;
  Pass::Kind kind;
  bool with_q, draws, argmax;

  int likely_next;
  int round;  // of the exchange
  Noise noise;

  const char* q;
  float q_scale;
  float p_max, p_factor, q_max, q_factor;

  // With filters or extras:
  Cutoff cutoff;
  float skip_below;  // stripes whose largest logit in the last survey was lower are not read
  bool entropy;
  const uint32_t* allowed;
  KeyRange range;

  Siblings without;  // with `kSkipsSiblings`
};

// By a whole warp. Has a bit for each place of `lane` in the tile, unless a sibling holds its
// token.
SPECDEC_INLINE uint32_t places_without(const Siblings& siblings, int tile, int lane) {
  uint32_t places = ~0u;
#pragma unroll 1
  for (int first = siblings.begin; first < siblings.end; first += kLanes) {
    const int own = siblings.token_of(first + lane_id());
    uint32_t in_tile = __ballot_sync(kAllLanes, own >= 0 && own / kTileSize == tile);
#pragma unroll 1
    for (; in_tile; in_tile &= in_tile - 1) {
      const int token = __shfl_sync(kAllLanes, own, __ffs(in_tile) - 1);
      const uint32_t distance = token - token_at(tile, lane, 0);
      const uint32_t run = distance / (kRunSize * kLanes), step = distance % (kRunSize * kLanes);
      if (distance < kTileSize && step < kRunSize) places &= ~(1u << (run * kRunSize + step));
    }
  }
  return places;
}

// What a block's leader and readers share.
template <bool kFilters>
struct SharedStorage {
  Exchange<2 * kStripes> exchange;  // the stripes of p, then those of q
  Command commands[2];              // a reader with no stripe may lag one order behind

  // The leader has no registers to spare for these.
  Request request;
  uint64_t tag;      // of this run's messages between teams
  int last_scouted;  // the nodes up to this one are open
};

template <>
struct SharedStorage<true> : SharedStorage<false> {
  // Of the last survey that the filters looked into. 48 bytes apart, these have no bank conflicts.
  struct {
    StripeStats stripe;
    float mass;
    int winners;
  } stripe_stats[kStripes];
  Histogram histogram;
};

// Passes cover the longer of the two rows.
template <bool kWithQ, bool kOptions>
SPECDEC_INLINE int pass_size(const Batch& args) {
  return kWithQ && kOptions ? args.token_limit : args.target.first.size;
}

}  // namespace specdec::cuda
