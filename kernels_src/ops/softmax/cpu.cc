#include "cpu/passes.h"
#include "ops/softmax/args.h"

namespace specdec {
namespace {

// Both conversions round to nearest even, and take a probability or NaN.
uint16_t to_bfloat16(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

uint16_t to_half(float value) {
  if (value != value) return 0x7fff;
  if (value < 0x1p-14f) return uint16_t(nearbyintf(value * 0x1p24f));
  const uint32_t bits = bit_cast<uint32_t>(value) - (112u << 23);
  return (bits + 0xfff + (bits >> 13 & 1)) >> 13;
}

void store(char* out, Dtype dtype, int token, float value) {
  if (dtype == Dtype::kFloat32) {
    reinterpret_cast<float*>(out)[token] = value;
  } else {
    reinterpret_cast<uint16_t*>(out)[token] =
        dtype == Dtype::kFloat16 ? to_half(value) : to_bfloat16(value);
  }
}

}  // namespace

void run(const SoftmaxArgs& args, const Launch&) {
  for (int64_t index = 0; index < args.rows; ++index) {
    const SoftmaxRow row(args, uint32_t(index));
    const float temperature = args.temperature.at(row.temperature_at).load().real();
    const float scale = scale_of(temperature);
    const Reduction reduction = cpu::row_stats({row.in, scale}, {}, nullptr);
    const bool valid = is_valid_temperature(temperature) && is_finite(reduction.max);
    for (int token = 0; token < row.in.size; ++token) {
      const float value = !valid ? NAN
                          : scale > 0.f
                              ? weight(row.in.logit(token), reduction.max, scale) / reduction.mass
                              : float(token == reduction.token);
      store(row.out, args.out_dtype, token, value);
    }
  }
}

}  // namespace specdec
