// Sets of the places that a lane has in a tile, as a bit for each.
#pragma once

#include "cuda/tiles/packed_tile.cuh"

namespace specdec::cuda {

// A bit for each place that passes the test.
template <int kCount, class Test>
SPECDEC_INLINE uint32_t places_where(Test test) {
  return fold_values<kCount>([&](int i) { return test(i) ? 1u << i : 0; },
                             [](uint32_t a, uint32_t b) { return a | b; });
}

template <class Logits>
SPECDEC_INLINE uint32_t places_from(float bound, const Logits& logits) {
  return places_where<kLaneSize>([&](int i) { return logits[i] >= bound; });
}

template <class Logits>
SPECDEC_INLINE uint32_t places_at(float logit, const Logits& logits) {
  return places_where<kLaneSize>([&](int i) { return logits[i] == logit; });
}

// A bit for each of this lane's places. A run is one byte of the bitmask, so each four lanes
// transpose the bytes of the words that `load_mask` gave them.
SPECDEC_INLINE uint32_t places_allowed(uint32_t word) {
  const int lane = lane_here();
  word = __byte_perm(word, __shfl_xor_sync(kAllLanes, word, 1), lane & 1 ? 0x3715 : 0x6240);
  return __byte_perm(word, __shfl_xor_sync(kAllLanes, word, 2), lane & 2 ? 0x3276 : 0x5410);
}

// Clears the places of the tied tokens that a cutoff drops. `first_token` is that of place 0.
template <class Part>
SPECDEC_INLINE uint32_t places_before_cut(const Part& part, int first_token, Cutoff cutoff) {
  const int last = cutoff.last_tie - first_token;
  return places_where<Part::kCount>(
      [&](int i) { return part[i] != cutoff.logit || token_at(0, 0, i) <= last; });
}

// These are called by a whole warp. They clear the places of `lane` that hold certain tokens.

// Each lane gives one token, or a negative number.
SPECDEC_INLINE uint32_t places_without_own(int own, int tile, int lane) {
  uint32_t places = ~0u;
  uint32_t in_tile = __ballot_sync(kAllLanes, uint32_t(own) / kTileSize == tile);
#pragma unroll 1
  for (; in_tile; in_tile &= in_tile - 1) {
    const int token = __shfl_sync(kAllLanes, own, __ffs(in_tile) - 1);
    const uint32_t distance = token - token_at(tile, lane, 0);
    const uint32_t run = distance / (kRunSize * kLanes), step = distance % (kRunSize * kLanes);
    if (distance < kTileSize && step < kRunSize) places &= ~(1u << (run * kRunSize + step));
  }
  return places;
}

SPECDEC_INLINE uint32_t places_without(const Siblings& siblings, int tile, int lane) {
  uint32_t places = ~0u;
#pragma unroll 1
  for (int first = siblings.begin; first < siblings.end; first += kLanes)
    places &= places_without_own(siblings.token_of(first + lane_id()), tile, lane);
  return places;
}

// Only the low word of each id is read. A list is bad if the other one matters.
SPECDEC_INLINE uint32_t places_without(const TokenLists& list, int tile, int lane) {
  const auto id = [&](int i) {
    return i < list.count ? __ldca(reinterpret_cast<const int*>(list.ids.at(0, i).address)) : kNone;
  };
  uint32_t places = ~0u;
#pragma unroll 1
  for (int first = 0; first < list.count; first += 2 * kLanes) {
    const int own = id(first + lane_here()), next = id(first + kLanes + lane_here());
    places &= places_without_own(own, tile, lane) & places_without_own(next, tile, lane);
  }
  return places;
}

}  // namespace specdec::cuda
