// Two sums that are formed side by side.
#pragma once

#include "core/portable.h"

namespace specdec {

struct Sums {
  float first, second;

  SPECDEC_INLINE Sums operator+(Sums other) const {
    return {first + other.first, second + other.second};
  }
};

}  // namespace specdec
