// The likeliest tokens that a warp has met, best first, and the lowest id first on ties.
#pragma once

#include "cuda/warp/lanes.cuh"
#include "rules/pass.h"

namespace specdec::cuda {

// Lane l holds entries l and l + 32. An entry is a key that orders tokens, or 0 for none.
class TopList {
 public:
  // What a reader leaves for its leader.
  struct Stored {
    uint64_t keys[Survey::kMostListed];
    int counted;
  };

  SPECDEC_INLINE explicit TopList(int length) : length_(length) {}

  SPECDEC_INLINE static uint64_t key_of(int token, float logit) {
    return uint64_t(Keys(Dtype::kFloat32).of(logit) ^ 1u << 31) << 32 | ~uint32_t(token);
  }

  // A token needs at least this logit to enter.
  SPECDEC_INLINE float least_logit() const { return candidate(last_).logit; }

  // Each lane offers one key, or 0.
  SPECDEC_INLINE void offer(uint64_t own) {
#pragma unroll 1
    for (uint32_t lanes; (lanes = __ballot_sync(kAllLanes, own > last_));) {
      const int lane = __ffs(lanes) - 1;
      insert(__shfl_sync(kAllLanes, own, lane));
      if (lane_id() == lane) own = 0;
    }
  }

  SPECDEC_INLINE void store(Stored& place, int counted) const {
    __syncwarp();
    place.keys[lane_id()] = first_, place.keys[kLanes + lane_id()] = second_;
    if (lane_id() == 0) place.counted = counted;
  }

  SPECDEC_INLINE void merge(const Stored& other) {
#pragma unroll 1
    for (int first = 0; first < length_; first += kLanes) offer(other.keys[first + lane_id()]);
  }

  template <class Action>
  SPECDEC_INLINE void each(Action action) const {
    WarpLanes::each(length_, [&](int i) { action(i, candidate(i < kLanes ? first_ : second_)); });
  }

 private:
  static_assert(Survey::kMostListed == 2 * kLanes);

  SPECDEC_INLINE static Candidate candidate(uint64_t key) {
    const float logit = Keys(Dtype::kFloat32).value(int(key >> 32) ^ 1u << 31);
    return {int(~uint32_t(key)), key ? logit : -INFINITY};
  }

  // The entries that are worse move one place on.
  SPECDEC_INLINE void insert(uint64_t key) {
    const int before = lane_id() - 1 & kLanes - 1;
    const uint64_t first = __shfl_sync(kAllLanes, first_, before),
                   second = __shfl_sync(kAllLanes, second_, before);
    first_ = greater(first_, lane_id() == 0 ? key : lesser(key, first));
    second_ = greater(second_, lesser(key, lane_id() == 0 ? first : second));
    last_ = __shfl_sync(kAllLanes, length_ > kLanes ? second_ : first_, (length_ - 1) % kLanes);
  }

  int length_;
  uint64_t first_ = 0, second_ = 0;
  uint64_t last_ = 0;  // entry `length_ - 1`
};

// What the leader asks of a `kTop` pass.
SPECDEC_INLINE Survey& shared_survey() {
  __shared__ Survey survey;
  return survey;
}

}  // namespace specdec::cuda
