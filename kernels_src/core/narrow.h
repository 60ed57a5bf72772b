// Rounds a float to the nearest value of a 16-bit dtype, as a GPU's own conversions do.
#pragma once

#include "core/row.h"

namespace specdec {

SPECDEC_INLINE uint16_t to_bfloat16(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

SPECDEC_INLINE uint16_t to_half(float value) {
  const float size = lesser(fabsf(value), 65536.f);
  const uint32_t bits = bit_cast<uint32_t>(size) - (112u << 23);
  const uint32_t normal = (bits + 0xfff + (bits >> 13 & 1)) >> 13;
  const uint32_t subnormal = bit_cast<uint32_t>(size + 0.5f);  // the addition does the rounding
  const uint32_t sign = bit_cast<uint32_t>(value) >> 31 << 15;
  return value != value ? 0x7fff : sign | (size < 0x1p-14f ? subnormal : normal);
}

// The opposite of `Row::logit`, for a token that the row has.
SPECDEC_INLINE void store_narrowed(const Row& row, int token, float logit) {
  char* at = const_cast<char*>(row.data) + token * row.step;
  if (row.dtype == Dtype::kFloat32) *reinterpret_cast<float*>(at) = logit;
  if (row.dtype == Dtype::kFloat16) *reinterpret_cast<uint16_t*>(at) = to_half(logit);
  if (row.dtype == Dtype::kBFloat16) *reinterpret_cast<uint16_t*>(at) = to_bfloat16(logit);
}

}  // namespace specdec
