#include <vector>

#include "cpu/threads.h"
#include "cpu/tile.h"
#include "ops/softmax/args.h"

namespace specdec {
namespace {

// Both conversions round to nearest even, and take a probability or NaN.
uint16_t to_bfloat16(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

uint16_t to_half(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value) - (112u << 23);
  const uint32_t normal = (bits + 0xfff + (bits >> 13 & 1)) >> 13;
  const uint32_t subnormal = bit_cast<uint32_t>(value + 0.5f);  // the addition does the rounding
  return value != value ? 0x7fff : value < 0x1p-14f ? subnormal : normal;
}

SPECDEC_VECTORISED void store(const float* __restrict values, float factor, int count, Dtype dtype,
                              char* __restrict out) {
  uint16_t* halves = reinterpret_cast<uint16_t*>(out);
  if (dtype == Dtype::kFloat32) {
    for (int i = 0; i < count; ++i) reinterpret_cast<float*>(out)[i] = values[i] * factor;
  } else if (dtype == Dtype::kFloat16) {
    for (int i = 0; i < count; ++i) halves[i] = to_half(values[i] * factor);
  } else {
    for (int i = 0; i < count; ++i) halves[i] = to_bfloat16(values[i] * factor);
  }
}

// Reads a row once. Each tile's weights are relative to its own largest logit until they are
// stored.
class RowSoftmax {
 public:
  explicit RowSoftmax(const SoftmaxArgs& args) : args_(args), tops_(tile_count(args.in.size)) {
    tiles_.reserve(tops_.size());
    for (size_t index = 0; index < tops_.size(); ++index) tiles_.emplace_back(index, args.in.size);
  }

  void operator()(int64_t index) {
    const SoftmaxRow row(args_, uint32_t(index));
    const float temperature = args_.temperature.at(row.temperature_at).load().real();
    const float scale = scale_of(temperature);
    const Reduction found = read({row.in, scale});
    const bool is_valid = is_valid_temperature(temperature) && is_finite(found.max);
    for (size_t t = 0; t < tiles_.size(); ++t) {
      cpu::Tile& tile = tiles_[t];
      const float factor = !is_valid     ? NAN
                           : scale > 0.f ? weight(tops_[t], found.max, scale) / found.mass
                                         : 1.f;
      if (is_valid && scale == 0.f) {
        float* const end = tile.values + tile.count;
        float* const best = int(t) == found.token ? std::find(tile.values, end, found.max) : end;
        std::fill(tile.values, end, 0.f);
        if (best != end) *best = 1.f;
      }
      store(tile.values, factor, lesser(tile.count, row.in.size - tile.first), args_.out_dtype,
            row.out + tile.first * width_of(args_.out_dtype));
    }
  }

 private:
  // The reduction's token numbers the first tile with the largest logit. Greedy tiles keep logits.
  Reduction read(const ScaledRow& scaled) {
    float max = -INFINITY;
    double mass = 0;
    int best = 0;
    for (size_t t = 0; t < tiles_.size(); ++t) {
      cpu::load(scaled, {}, tiles_[t]);
      const float top = tops_[t] = cpu::largest(tiles_[t]);
      if (scaled.scale > 0.f) {
        cpu::weigh(tiles_[t], greater(top, -FLT_MAX), scaled.scale, 1.f);
        if (top > max) mass *= weight(max, top, scaled.scale);
        if (top > -INFINITY)
          mass += cpu::sum(tiles_[t]) * weight(top, greater(max, top), scaled.scale);
      }
      if (top > max) best = int(t);
      max = max_or_nan(max, top);
    }
    return {max, float(mass), best};
  }

  const SoftmaxArgs& args_;
  std::vector<cpu::Tile> tiles_;
  std::vector<float> tops_;
};

}  // namespace

void run(const SoftmaxArgs& args, const Launch& launch) {
  cpu::share_out(args.rows, args.in.size, launch, [&] { return RowSoftmax(args); });
}

}  // namespace specdec
