// The arguments of a bookkeeping task. specdec_jit makes the outputs itself, so only the caller's
// arguments are checked. Exports read them inside braced lists, which are evaluated in order.
#pragma once

#include "ffi/arguments.h"

namespace specdec {

class TaskCall : public Arguments {
 public:
  using Arguments::Arguments;

  // A contiguous tensor of specdec_jit's own, or null.
  template <class T = int32_t>
  T* own() {
    const Argument tensor = next("an output");
    return tensor.is_given() ? reinterpret_cast<T*>(tensor.data()) : nullptr;
  }

  Setting start(int64_t requests) {
    const Argument start = next("start");
    return start.one_each(start.integers(), requests);
  }

  template <class Task>
  void apply(const Task& task, int64_t items) const {
    if (items > kMaxRequests) main.bad_value(too_many_rows());
    if (items > 0) run(task, items, launch());
  }
};

}  // namespace specdec
