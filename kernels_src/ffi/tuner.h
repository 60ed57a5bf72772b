// A `DraftTuner` among the fields of a call.
#pragma once

#include "abi/ops.h"
#include "ops/tuner/tuner.h"

namespace specdec {

inline Tuner tuner_in(const fields::Tuning& f) {
  if (!f.tunings.is_given()) return {};
  return {f.tunings.pointer<NodeTuning>(), f.noted_lists.pointer<NotedList>(),
          f.noted_lists.size(0), int(f.tunings.size(0))};
}

}  // namespace specdec
