// Runs a task on the GPU, with a warp for each item. A task is bookkeeping over independent items:
// a struct of arguments with a method `apply<Lanes>(item)`, which both backends can run.
#pragma once

#include "cuda/runtime/kernel.h"
#include "cuda/warp/team.cuh"

namespace specdec::cuda {

constexpr int kItemsPerBlock = 4;

template <class Task>
__global__ void task_kernel(const __grid_constant__ Task task, int64_t items) {
  const int64_t item = int64_t(blockIdx.x) * kItemsPerBlock + warp_id();
  wait_for_inputs();
  if (item < items) task.template apply<WarpLanes>(item);
}

template <class Task>
void for_each_item(const Task& task, int64_t items, const Launch& launch) {
  static Kernel kernel(task_kernel<Task>);
  Stream stream(launch);
  kernel.launch(stream, kernel.capacity(stream),
                {divide_up(items, kItemsPerBlock), 1, kItemsPerBlock}, task, items);
}

}  // namespace specdec::cuda
