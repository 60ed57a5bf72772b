// One row of logits in memory, and its division into tiles and stripes.
#pragma once

#include "abi/constants.h"
#include "core/portable.h"

namespace specdec {

// A tile is what one warp reads at once: runs of consecutive tokens, dealt to its lanes in turn.
// Tile t belongs to stripe t mod kStripes. All of this depends on token ids alone, so every
// schedule, alignment, dtype and backend adds and races the same sets of tokens.
constexpr int kLanes = 32;
constexpr int kLaneSize = kTileSize / kLanes;
constexpr int kRunSize = 8;

template <int kRun = kRunSize>
SPECDEC_INLINE int token_at(int tile, int lane, uint32_t place) {
  return tile * kTileSize + lane * kRun + int(place / kRun * (kRun * kLanes) + place % kRun);
}

SPECDEC_ANYWHERE int tile_count(int size) { return uint32_t(size + kTileSize - 1) / kTileSize; }
SPECDEC_ANYWHERE int stripe_count(int size) { return lesser(tile_count(size), kStripes); }

enum class Dtype : uint8_t { kFloat32, kFloat16, kBFloat16 };

SPECDEC_ANYWHERE int width_of(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : 2; }

struct Row {
  const char* data;
  int64_t step;  // bytes from one token to the next
  int size;
  Dtype dtype;
  bool holds_probabilities;  // they are read as their base-2 logarithms, and so become logits

  SPECDEC_ANYWHERE int width() const { return width_of(dtype); }

  // The stored form of "impossible", which stands in for tokens past the end.
  SPECDEC_INLINE uint32_t blank() const {
    if (holds_probabilities) return 0;
    return dtype == Dtype::kFloat32 ? 0xff800000u : dtype == Dtype::kFloat16 ? 0xfc00u : 0xff80u;
  }

  // Loading is apart from decoding so that a GPU thread can do other work during the load.
  SPECDEC_INLINE uint32_t load(int token) const {
    const bool exists = uint32_t(token) < uint32_t(size);
    const char* at = data + token * step;
    uint32_t bits = blank();
    if (exists && width() == 4) bits = *reinterpret_cast<const uint32_t*>(at);
    if (exists && width() == 2) bits = *reinterpret_cast<const uint16_t*>(at);
    return bits;
  }

  SPECDEC_INLINE float decode(uint32_t bits) const {
    const float value = dtype == Dtype::kFloat16    ? from_half(uint16_t(bits))
                        : dtype == Dtype::kBFloat16 ? bit_cast<float>(bits << 16)
                                                    : bit_cast<float>(bits);
    return holds_probabilities ? log_of_two(value) : value;
  }

  SPECDEC_INLINE float logit(int token) const { return decode(load(token)); }
};

// exp((logit - max) / temperature). Subtracting first keeps it accurate for any size of logit.
SPECDEC_INLINE float weight(float logit, float max, float scale) {
  return power_of_two((logit - max) * scale);
}

SPECDEC_INLINE bool is_valid_temperature(float temperature) {
  return temperature >= 0.f && temperature < INFINITY;
}

// The `scale` that `weight` takes. Zero stands for greedy; otherwise it is positive and finite.
SPECDEC_INLINE float scale_of(float temperature) {
  if (!(temperature > 0.f)) return 0.f;
  return fminf(fmaxf(kLog2E * reciprocal(temperature), FLT_MIN), FLT_MAX);
}

}  // namespace specdec
