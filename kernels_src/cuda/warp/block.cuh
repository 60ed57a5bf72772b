// What the threads of a block do together. cpu/block.h has the same for one thread, with equal
// bits.
//
// Every thread makes each call, and afterwards sees what any of them has stored in it.
#pragma once

#include "core/sums.h"
#include "cuda/warp/lanes.cuh"

namespace specdec::cuda {

template <int kThreads>
struct Block {
  template <class Action>
  SPECDEC_INLINE static void each(int count, Action action) {
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += kThreads) action(i);
    __syncthreads();
  }

  template <class Value>
  SPECDEC_INLINE static Sums sums(int count, Value value) {
    __shared__ Sums of_warps[kWarps];
    const auto across = [](int lanes, Sums own) {
#pragma unroll
      for (int distance = lanes / 2; distance > 0; distance /= 2) {
        own = own + Sums{__shfl_xor_sync(kAllLanes, own.first, distance),
                         __shfl_xor_sync(kAllLanes, own.second, distance)};
      }
      return own;
    };
    Sums own{};
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += kThreads) own = own + value(i);
    return across(kWarps, exchange(of_warps, across(kLanes, own)));
  }

  // The values are not negative.
  template <class Value>
  SPECDEC_INLINE static float largest(int count, Value value) {
    __shared__ float of_warps[kWarps];
    float own = 0.f;
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += kThreads) own = fmaxf(own, value(i));
    return warp_max(exchange(of_warps, warp_max(own)));
  }

 private:
  static constexpr int kWarps = kThreads / kLanes;

  // Takes each warp's value, and gives lane l that of warp l.
  template <class T>
  SPECDEC_INLINE static T exchange(T (&of_warps)[kWarps], T own) {
    if (lane_id() == 0) of_warps[threadIdx.x / kLanes] = own;
    __syncthreads();
    own = of_warps[threadIdx.x % kWarps];
    __syncthreads();
    return own;
  }
};

}  // namespace specdec::cuda
