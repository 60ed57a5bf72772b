#include <vector>

#include "core/narrow.h"
#include "cpu/summary.h"
#include "cpu/threads.h"
#include "ops/softmax/args.h"

namespace specdec {
namespace {

SPECDEC_VECTORISED void multiply(float* values, float factor, int count) {
  for (int i = 0; i < count; ++i) values[i] *= factor;
}

SPECDEC_VECTORISED void narrow(const float* __restrict values, int count, Dtype dtype,
                               uint16_t* __restrict halves) {
  if (dtype == Dtype::kFloat16) {
    for (int i = 0; i < count; ++i) halves[i] = to_half(values[i]);
  } else {
    for (int i = 0; i < count; ++i) halves[i] = to_bfloat16(values[i]);
  }
}

// Reads a row once. Each tile's weights are relative to its own largest logit until all are known.
class RowSoftmax {
 public:
  explicit RowSoftmax(const SoftmaxArgs& args)
      : args_(args),
        size_(args.in.size),
        tops_(tile_count(size_)),
        wide_(args.out_dtype == Dtype::kFloat32 ? 0 : size_) {}

  void operator()(int64_t index) {
    const SoftmaxRow row(args_, uint32_t(index));
    float* const out = wide_.empty() ? reinterpret_cast<float*>(row.out) : wide_.data();
    const float temperature = args_.temperature.at(row.temperature_at).load().real();
    const ScaledRow scaled{row.in, scale_of(temperature)};
    if (!is_valid_temperature(temperature) ||
        !(scaled.scale > 0.f ? write_probabilities(scaled, out) : write_one_hot(scaled, out))) {
      std::fill_n(out, size_, NAN);
    }
    if (!wide_.empty()) narrow(out, size_, args_.out_dtype, reinterpret_cast<uint16_t*>(row.out));
  }

 private:
  // Both of these return false if the row is broken.

  bool write_probabilities(const ScaledRow& scaled, float* out) {
    const float scale = scaled.scale;
    float max = -FLT_MAX;
    double mass = 0;
    for (size_t t = 0; t < tops_.size(); ++t) {
      cpu::Tile tile(t, size_);
      cpu::load(scaled, {}, tile);
      const float top = tops_[t] = max_or_nan(cpu::largest(tile), -FLT_MAX);
      if (!is_finite(top)) return false;
      if (top > max) mass *= weight(max, top, scale), max = top;
      // The last tile may be padded past the end of the output.
      float padded[kTileSize];
      float* const weights = tile.first + tile.count > size_ ? padded : out + tile.first;
      mass += cpu::weigh_into(weights, tile, scaled.row, top, scale) * weight(top, max, scale);
      if (weights == padded) std::copy_n(padded, size_ - tile.first, out + tile.first);
    }
    for (int t = 0, first = 0; first < size_; ++t, first += kTileSize) {
      const float factor = weight(tops_[t], max, scale) / float(mass);
      multiply(out + first, factor, lesser(kTileSize, size_ - first));
    }
    return mass > 0;
  }

  bool write_one_hot(const ScaledRow& scaled, float* out) const {
    cpu::Summary summary;
    summary.read(scaled);
    if (!is_finite(summary.max)) return false;
    std::fill_n(out, size_, 0.f);
    out[summary.argmax] = 1.f;
    return true;
  }

  const SoftmaxArgs& args_;
  const int size_;
  std::vector<float> tops_;
  std::vector<float> wide_;  // the row, on its way to a 16-bit output
};

}  // namespace

void run(const SoftmaxArgs& args, const Launch& launch) {
  cpu::share_out(args.rows, args.in.size, launch, [&] { return RowSoftmax(args); });
}

}  // namespace specdec
