// A team's `Shortlist`. Readers append tokens to the first block's copy, through distributed shared
// memory, and then all warps of that block sort them.
#pragma once

#include "cuda/warp/team.cuh"
#include "rules/pass.h"

namespace specdec::cuda {

class TeamList : public Shortlist {
 public:
  Survey survey;  // of the pass in progress

  // By each leader, before its first command.
  SPECDEC_INLINE void clear() {
    if (lane_id() == 0) tally_ = {}, appended_ = 0;
  }

  // By a reader. Each lane adds `candidate_at(place)` for the bits of `places`.
  template <class CandidateAt>
  SPECDEC_INLINE void append(const Team& team, uint32_t places, CandidateAt candidate_at) {
    int end = reserve(team, __popc(places));
#pragma unroll 1
    for (; __any_sync(kAllLanes, places && end < kCapacity); places &= places - 1, ++end) {
      const uint64_t key = key_of(candidate_at(__ffs(places) - 1 & kLaneSize - 1));
      if (places && end < kCapacity) store_in(team, 0, keys_[end], key);
    }
  }

  // By a reader, at the end of its pass. Every block gets the team's whole tally.
  SPECDEC_INLINE void add_to_tally(const Team& team, Tally own) {
    if (lane_id() < team.size) {
      if (own.listed) add_in(team, lane_id(), tally_.listed, own.listed);
      if (own.counted) add_in(team, lane_id(), tally_.counted, own.counted);
    }
    __syncwarp();
  }

  // By all warps of the team. A token's place is the number of keys above its own.
  SPECDEC_INLINE Tally sort(const Team& team) {
    constexpr int kShare = 4;  // lanes that count for one token
    team_sync(team);
    const Tally tally{uniform(tally_.listed), uniform(tally_.counted)};
    const int count = team.rank == 0 && tally.listed <= kCapacity ? tally.listed : 0;
#pragma unroll 1
    for (int first = warp_id() * kLanes; first < count * kShare; first += blockDim.x) {
      const int i = (first + lane_id()) / kShare;
      const uint64_t own = keys_[min(i, count - 1)];
      int place = 0;
#pragma unroll 4
      for (int j = lane_id() % kShare; j < count; j += kShare) place += keys_[j] > own;
      __syncwarp();
#pragma unroll
      for (int distance = 1; distance < kShare; distance *= 2)
        place += __shfl_xor_sync(kAllLanes, place, distance);
      if (i < count && lane_id() % kShare == 0) best[place] = candidate_of(own);
    }
    block_sync();
    if (warp_id() == 0) clear();
    return tally;
  }

 private:
  // Returns where this lane's keys go. In a crowded tile, one lane reserves room for all.
  SPECDEC_INLINE int reserve(const Team& team, int count) {
    constexpr int kCrowded = 4;
    if (!__any_sync(kAllLanes, count > kCrowded))
      return count ? add_in(team, 0, appended_, count) : 0;
    const int through = sum_through_lane(count);
    const int before = lane_id() == kLanes - 1 ? add_in(team, 0, appended_, through) : 0;
    return __shfl_sync(kAllLanes, before, kLanes - 1) + through - count;
  }

  // Keys are distinct, and larger for the tokens that come first.
  SPECDEC_INLINE static uint64_t key_of(Candidate c) {
    return uint64_t(Keys(Dtype::kFloat32).of(c.logit) ^ 1u << 31) << 32 | ~uint32_t(c.token);
  }

  SPECDEC_INLINE static Candidate candidate_of(uint64_t key) {
    return {int(~uint32_t(key)), Keys(Dtype::kFloat32).value(int(key >> 32) ^ 1u << 31)};
  }

  uint64_t keys_[kCapacity];
  Tally tally_;
  int appended_;
};

SPECDEC_INLINE TeamList& shared_list() {
  __shared__ TeamList list;
  return list;
}

}  // namespace specdec::cuda
