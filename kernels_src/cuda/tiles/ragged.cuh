// Lets a row of adjacent 16-bit logits be loaded in aligned vectors, wherever it starts and ends.
//
// The loads begin at the vector that holds a tile's first logit, and the warp then slides the
// logits into their places. The vector that follows the whole ones is the edge. Lanes load it a
// logit each, so that nothing past the end of the row is read.
#pragma once

#include "cuda/warp/lanes.cuh"

namespace specdec::cuda {

// For one tile, in which a run is one vector. `blank` is a word of impossible logits.
template <int kRun>
class Ragged {
 public:
  SPECDEC_INLINE Ragged(const Row& row, int tile, uint32_t blank)
      : row_(row),
        blank_(blank),
        lane_(pinned_here(lane_id())),
        first_(tile * kTileSize),
        skew_(uint32_t(pinned_here(reinterpret_cast<uintptr_t>(row.data))) / 2 % kRun),
        end_((row.size + skew_) & -kRun) {}

  // What to load instead of the row.
  SPECDEC_INLINE Row whole_vectors() const {
    Row whole = row_;
    whole.data -= 2 * skew_, whole.size = end_;
    return whole;
  }

  SPECDEC_INLINE uint32_t load_edge() const {
    const uint32_t token = min(first_ + kTileSize, end_) - skew_ + lane_ % kRun;
    uint32_t edge = blank_;
    if (token < uint32_t(row_.size)) {
      const size_t at = __cvta_generic_to_global(row_.data) + 2 * token;
      asm volatile("ld.global.L1::no_allocate.u16 %0, [%1];" : "=r"(edge) : "l"(at));
    }
    return edge;
  }

  SPECDEC_INLINE void settle(uint32_t* words, uint32_t edge) const {
    // Lane i gets the word that starts with the edge's logit i.
    edge = __byte_perm(edge, __shfl_down_sync(kAllLanes, edge, 1), 0x5410);
    if (end_ < first_ + kTileSize) {
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        const uint32_t word = __shfl_sync(kAllLanes, edge, 2 * i);
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
          if (token_at<kRun>(0, lane_, run * kRun) == end_ - first_) words[run * kWords + i] = word;
        }
      }
      edge = blank_;
    }
    int slid = 0;
#pragma unroll 1
    for (; slid + 2 <= skew_; slid += 2) slide<2>(words, __shfl_sync(kAllLanes, edge, slid));
    if (slid < skew_) slide<1>(words, __shfl_sync(kAllLanes, edge, slid));
  }

 private:
  static constexpr int kRuns = kLaneSize / kRun, kWords = kRun / 2;

  // Moves all logits one or two places forward. The end of a run comes from the next lane, for the
  // last lane from the first one's next run, and at the very end from `last`.
  template <int kPlaces>
  SPECDEC_INLINE void slide(uint32_t* words, uint32_t last) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      uint32_t* own = words + run * kWords;
      const uint32_t passed = lane_ > 0 ? own[0] : run + 1 < kRuns ? own[kWords] : last;
      const uint32_t taken = __shfl_sync(kAllLanes, passed, lane_ + 1);
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        const uint32_t next = i + 1 < kWords ? own[i + 1] : taken;
        own[i] = kPlaces == 2 ? next : __byte_perm(own[i], next, 0x5432);
      }
    }
  }

  const Row row_;
  const uint32_t blank_;
  const int lane_, first_;
  const int skew_;  // how far into a vector the row starts
  const int end_;   // of its whole vectors, from the start of that one
};

}  // namespace specdec::cuda
