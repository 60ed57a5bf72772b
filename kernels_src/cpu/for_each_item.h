// Runs a task on the CPU. cuda/runtime/for_each_item.cuh says what a task is.
#pragma once

#include "cpu/lanes.h"

namespace specdec::cpu {

template <class Task>
void for_each_item(const Task& task, int64_t items) {
  for (int64_t item = 0; item < items; ++item) task.template apply<OneLane>(item);
}

}  // namespace specdec::cpu
