// How a row of the target is read if it holds a NaN or a +inf.
//
// A NaN is an impossible token, and the tokens at +inf share all the probability. The maximum of a
// row's first pass shows either of them, and the row is then read again with this mending. So an
// ordinary row is never tested for them.
#pragma once

#include "core/portable.h"

namespace specdec {

struct Mending {
  static constexpr uint16_t kHasNan = 1, kHasInfinity = 2;

  uint16_t found;

  SPECDEC_INLINE bool has_nan() const { return found & kHasNan; }
  SPECDEC_INLINE bool has_infinity() const { return found & kHasInfinity; }

  // Takes note of a pass's maximum, and returns whether the row has to be read again.
  SPECDEC_INLINE bool learn(float max) {
    const uint16_t before = found;
    found |= max != max ? kHasNan : max == INFINITY ? kHasInfinity : 0;
    return found != before;
  }

  SPECDEC_INLINE float apply(float logit) const {
    if (has_infinity()) return logit == INFINITY ? 0.f : -INFINITY;
    return logit == logit ? logit : -INFINITY;
  }
};

}  // namespace specdec
