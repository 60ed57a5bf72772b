// Which kind of tile can read the rows of a launch.
#pragma once

#include "abi/variants.h"
#include "core/row.h"

namespace specdec::cuda {

SPECDEC_ANYWHERE constexpr Dtype dtype_of(Packing packing) {
  if (packing == Packing::kBFloat16 || packing == Packing::kRaggedBFloat16) return Dtype::kBFloat16;
  return packing == Packing::kFloat32 ? Dtype::kFloat32 : Dtype::kFloat16;
}

// Whether some row does not start, or does not end, with a whole vector. `strides` is all the
// strides between rows, or-ed together.
inline bool is_ragged(const Row& first, int64_t strides) {
  return (reinterpret_cast<uintptr_t>(first.data) | strides | first.size * first.width()) % 16;
}

inline Packing packing_of(const Row& first, bool ragged) {
  if (first.step != first.width() || first.holds_probabilities) return Packing::kAnyRow;
  if (first.dtype == Dtype::kBFloat16)
    return ragged ? Packing::kRaggedBFloat16 : Packing::kBFloat16;
  if (first.dtype == Dtype::kFloat16) return ragged ? Packing::kRaggedFloat16 : Packing::kFloat16;
  return ragged ? Packing::kAnyRow : Packing::kFloat32;
}

}  // namespace specdec::cuda
