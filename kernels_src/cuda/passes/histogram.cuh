// A team's histogram. Readers count into their own block's bins, and the leaders add them up.
#pragma once

#include "cuda/warp/team.cuh"
#include "rules/pass.h"

namespace specdec::cuda {

class Histogram {
 public:
  static constexpr int kCount = KeyRange::kBins, kEach = kCount / kLanes;

  // By a warp, before the first use.
  SPECDEC_INLINE void clear() {
    for (int bin = lane_id(); bin < kCount; bin += kLanes) take(bin);
  }

  // Adds `count` tokens of one logit and one bin.
  SPECDEC_INLINE void add(const KeyRange& range, int key, int count, float logit, float max,
                          float scale) {
    const uint32_t depth = range.depth(key);
    if (depth > range.span) return;
    const uint32_t bin = depth >> range.shift;
    atomicAdd(&counts_[bin], count);
    if (range.has_one_logit_a_bin()) return;
    if (__float_as_uint(logit) & 0xffff) atomicOr(&counts_[bin], kFine);
    // Shared memory has no 64-bit add of its own.
    const uint64_t mass = Amount::mass_of(weight(logit, max, scale)) * uint32_t(count);
    const uint32_t low = uint32_t(mass);
    const uint32_t high = uint32_t(mass >> 32) + (atomicAdd(&lows_[bin], low) > ~low);
    if (high) atomicAdd(&highs_[bin], high);
  }

  // By each leader, once its readers have finished. Takes two rounds of the exchange if the team
  // has several blocks, whose number is a power of two: each block sums some bins for all.
  template <class Exchange>
  SPECDEC_INLINE void total(const Pass& pass, Exchange& exchange, Team team, int& round) {
    const int lane = lane_here();
    team.size = pinned_here(team.size), team.rank = pinned_here(team.rank);
    const Amount* sums = totals_;
    if (team.size == 1) {
#pragma unroll 2
      for (int bin = lane; bin < kCount; bin += kLanes) totals_[slot(bin)] = take(bin);
      __syncwarp();
    } else {
      const int bits = __ffs(team.size) - 1, share = kCount >> bits;
#pragma unroll 4
      for (int i = 0; i < kEach; ++i) {
        const int bin = i * kLanes + lane;
        exchange.send(team, round, bin >> (8 - bits), team.rank * share + (bin & share - 1),
                      take(bin));
      }
      const Amount* parts = exchange.template receive<Amount>(team, round++, kCount);
#pragma unroll 1
      for (int own = lane; own < share; own += kLanes) {
        Amount sum{};
#pragma unroll 2
        for (int rank = 0; rank < team.size; ++rank) {
          const Amount part = parts[rank * share + own];
          sum = {sum.mass + part.mass, sum.count + part.count, sum.is_fine | part.is_fine};
        }
#pragma unroll 2
        for (int rank = 0; rank < team.size; ++rank) {
          exchange.send(team, round, rank, slot(team.rank * share + own), sum);
        }
      }
      __syncwarp();
      sums = exchange.template receive<Amount>(team, round++, kCount);
    }
    accumulate(pass, sums, lane);
  }

  SPECDEC_INLINE Amount down_to(int bin) const { return totals_[slot(bin)]; }

 private:
  static_assert(kCount == 1 << 8);
  static constexpr uint32_t kFine = 1u << 31;  // in a count

  // Lane l has bins kEach l onwards, and reads them without bank conflicts.
  SPECDEC_INLINE static int slot(uint32_t bin) { return bin % kEach * kLanes + bin / kEach; }

  SPECDEC_INLINE Amount take(int bin) {
    const Amount amount{uint64_t(highs_[bin]) << 32 | lows_[bin], counts_[bin] & ~kFine,
                        counts_[bin] & kFine};
    counts_[bin] = lows_[bin] = highs_[bin] = 0;
    return amount;
  }

  SPECDEC_INLINE void accumulate(const Pass& pass, const Amount* sums, int lane) {
    const Keys keys(pass.p.dtype());
    Amount own{};
#pragma unroll 4
    for (int i = 0; i < kEach; ++i) {
      Amount amount = sums[i * kLanes + lane];
      const float logit =
          pass.range.of_ties ? pass.cutoff.logit : keys.value(pass.range.key_at(lane * kEach + i));
      const uint64_t each = Amount::mass_of(weight(logit, pass.p.max, pass.p.scale));
      if (pass.range.has_one_logit_a_bin()) amount.mass = amount.count * each;
      own = own + amount;
      totals_[i * kLanes + lane] = {own.mass, own.count, amount.is_fine};
    }
    Amount through = own;
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
      const Amount earlier{__shfl_up_sync(kAllLanes, through.mass, distance),
                           __shfl_up_sync(kAllLanes, through.count, distance), 0};
      if (lane >= distance) through = through + earlier;
    }
    const Amount before{through.mass - own.mass, through.count - own.count, 0};
#pragma unroll 4
    for (int i = 0; i < kEach; ++i) {
      Amount& total = totals_[i * kLanes + lane];
      total = {total.mass + before.mass, total.count + before.count, total.is_fine};
    }
    __syncwarp();
  }

  uint32_t counts_[kCount], lows_[kCount], highs_[kCount];
  Amount totals_[kCount];
};

}  // namespace specdec::cuda
