// Writes a warp's tile of probabilities, in any dtype and at any alignment.
#pragma once

#include "cuda/warp/lanes.cuh"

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
// With `kShifts`, the lanes before a 128-byte line starts are a run ahead, so stores fill lines.
// Multiplying only now spares registers: it moves each value to where its store needs it.
template <int kSkip, bool kShifts>
SPECDEC_INLINE void store_shifted(const float (&values)[kLaneSize], float factor, float* start) {
  const int lane = lane_id();
  const bool ahead = !kShifts || lane < -reinterpret_cast<uintptr_t>(start + kSkip) / 16 % 8;
  float4 before{};
#pragma unroll
  for (int run = 0; run < kLaneSize; run += kRun) {
    const bool last = run + kRun == kLaneSize;
    float v[kRun];
#pragma unroll
    for (int i = 0; i < kRun - kSkip; ++i) v[i] = values[run + kSkip + i] * factor;
#pragma unroll
    for (int i = 0; i < kSkip; ++i) {
      if (run == 0 && lane == 0) start[i] = values[i] * factor;
      const float passed =
          !last && lane == 0 ? values[(run + kRun + i) % kLaneSize] : values[run + i];
      v[kRun - kSkip + i] = __shfl_sync(kAllLanes, passed, lane + 1) * factor;
    }
    const float4 now = make_float4(v[0], v[1], v[2], v[3]);
    float4* at = reinterpret_cast<float4*>(start + kSkip + run * kLanes) + lane;
    if (ahead || run > 0) __stcs(ahead ? at : at - kLanes, ahead ? now : before);
    before = now;
    if (ahead || !last) continue;
    if (kSkip > 0 && lane == kLanes - 1) {
#pragma unroll
      for (int i = 0; i < kRun - kSkip; ++i) reinterpret_cast<float*>(at)[i] = v[i];
    } else {
      __stcs(at, now);
    }
  }
}

// Stores `values` times `factor`. `turntable` is the warp's own. Tiles that cannot take vectors
// pass through it, so that adjacent lanes still write adjacent tokens. Shifts cost time, so the
// kernels for aligned rows go without.
template <bool kShifts>
SPECDEC_INLINE void store_tile(float (&values)[kLaneSize], float factor, char* out, Dtype dtype,
                               int size, int tile, float4* turntable) {
  if (dtype == Dtype::kFloat32 && (tile + 1) * kTileSize <= size) {
    float* start = reinterpret_cast<float*>(out) + tile * kTileSize;
    const uint32_t skip = -reinterpret_cast<uintptr_t>(out) / sizeof(float) % kRun;
    if (skip == 0) return store_shifted<0, kShifts>(values, factor, start);
    if constexpr (kShifts) {
      if (skip == 1) return store_shifted<1, true>(values, factor, start);
      if (skip == 2) return store_shifted<2, true>(values, factor, start);
      return store_shifted<3, true>(values, factor, start);
    }
  }
#pragma unroll
  for (float& value : values) value *= factor;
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
      if (tile * kTileSize + at >= size) return;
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
