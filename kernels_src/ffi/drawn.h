// Reads the tensor in which a q remembers its drafts.
#pragma once

#include "ffi/argument.h"
#include "rules/drawn.h"

namespace specdec {

// It has the leading dimensions of `q`, which is the lists' ids or the whole rows.
inline Drawn drawn_like(const Argument& drawn, const Argument& q) {
  if (!drawn.is_given()) return {};
  const int64_t width = greater<int64_t>(drawn.size(-1), 2);
  const Output<int32_t> cells = q.rank() == 2
                                    ? drawn.output<int32_t>({q.size(0), width})
                                    : drawn.output<int32_t>({q.size(0), q.size(1), width});
  return {{cells.data, cells.stride, drawn.stride(1), cells.step},
          int(lesser<int64_t>(width - 1, kMaxNodes))};
}

}  // namespace specdec
