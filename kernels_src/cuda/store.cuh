// Writes a warp's tile of probabilities, in any dtype and at any alignment.
#pragma once

#include "cuda/warp.cuh"

namespace specdec::cuda {

// Runs of 4 make every store of fp32 a whole, coalesced 16 bytes.
constexpr int kRun = 4;

SPECDEC_INLINE uint32_t pack_pair(Dtype dtype, float low, float high) {
  uint32_t pair;
  if (dtype == Dtype::kFloat16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// A whole tile of fp32 whose first aligned vector starts at token `kSkip`. Each lane stores the
// rest of its run with the start of the next lane's, and the tile's two ends go one by one.
template <int kSkip>
SPECDEC_INLINE void store_shifted(const float (&values)[kLaneSize], float* own) {
#pragma unroll
  for (int run = 0; run < kLaneSize; run += kRun) {
    const bool last = run + kRun == kLaneSize;
    float v[kRun];
#pragma unroll
    for (int i = 0; i < kRun - kSkip; ++i) v[i] = values[run + kSkip + i];
#pragma unroll
    for (int i = 0; i < kSkip; ++i) {
      if (run == 0 && lane_id() == 0) own[i] = values[i];
      const float passed =
          !last && lane_id() == 0 ? values[(run + kRun + i) % kLaneSize] : values[run + i];
      v[kRun - kSkip + i] = __shfl_sync(kAllLanes, passed, lane_id() + 1);
    }
    float* at = own + run * kLanes + kSkip;
    if (kSkip > 0 && last && lane_id() == kLanes - 1) {
#pragma unroll
      for (int i = 0; i < kRun - kSkip; ++i) at[i] = v[i];
    } else {
      __stcs(reinterpret_cast<float4*>(at), make_float4(v[0], v[1], v[2], v[3]));
    }
  }
}

// `turntable` is the warp's own. Tiles that cannot take vectors pass through it, so that adjacent
// lanes still write adjacent tokens. Only a kernel for any row has registers to spare for shifts.
template <bool kShifts>
SPECDEC_INLINE void store_tile(const float (&values)[kLaneSize], char* out, Dtype dtype, int size,
                               int tile, float4* turntable) {
  if (dtype == Dtype::kFloat32 && (tile + 1) * kTileSize <= size) {
    float* own = reinterpret_cast<float*>(out) + token_at<kRun>(tile, lane_id(), 0);
    const uint32_t skip = -reinterpret_cast<uintptr_t>(out) / sizeof(float) % kRun;
    if (skip == 0) return store_shifted<0>(values, own);
    if (kShifts && skip == 1) return store_shifted<1>(values, own);
    if (kShifts && skip == 2) return store_shifted<2>(values, own);
    if (kShifts) return store_shifted<3>(values, own);
  }
  constexpr int kSpan = kRun * kLanes;
  const bool vectors = size % kRun == 0 && reinterpret_cast<uintptr_t>(out) % 16 == 0;
  const int first = tile * kTileSize + lane_id() * (vectors ? kRun : 1), left = size - first;
  float* wide = reinterpret_cast<float*>(out) + first;
  uint16_t* narrow = reinterpret_cast<uint16_t*>(out) + first;
  const auto for_runs = [&](auto action) {
#pragma unroll
    for (int run = 0; run < kLaneSize / kRun; ++run) {
      const float* v = values + run * kRun;
      action(run * kSpan, make_float4(v[0], v[1], v[2], v[3]));
    }
  };
  if (vectors && dtype == Dtype::kFloat32) {
    for_runs([&](int at, float4 v) {
      if (at < left) __stcs(reinterpret_cast<float4*>(wide + at), v);
    });
  } else if (vectors) {
    for_runs([&](int at, float4 v) {
      const uint2 pairs{pack_pair(dtype, v.x, v.y), pack_pair(dtype, v.z, v.w)};
      if (at < left) *reinterpret_cast<uint2*>(narrow + at) = pairs;
    });
  } else {
    for_runs([&](int at, float4 v) {
      turntable[lane_id()] = v;
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kSpan; i += kLanes) {
        const float value = reinterpret_cast<const float*>(turntable)[i + lane_id()];
        if (at + i < left && dtype == Dtype::kFloat32) wide[at + i] = value;
        if (at + i < left && dtype != Dtype::kFloat32)
          narrow[at + i] = pack_pair(dtype, value, 0.f);
      }
      __syncwarp();
    });
  }
}

}  // namespace specdec::cuda
