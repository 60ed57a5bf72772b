// Runs a step of rules/steps.h, with a warp for each item.
#pragma once

#include "cuda/runtime.h"
#include "cuda/team.cuh"

namespace specdec::cuda {

constexpr int kItemsPerBlock = 4;

template <class OneStep>
__global__ void step_kernel(const __grid_constant__ OneStep step, int64_t items) {
  const int64_t item = int64_t(blockIdx.x) * kItemsPerBlock + warp_id();
  wait_for_inputs();
  if (item < items) step.template apply<WarpLanes>(item);
}

template <class OneStep>
void launch_step(const OneStep& step, int64_t items, const Launch& launch) {
  static Kernel kernel(step_kernel<OneStep>);
  Stream stream(launch);
  kernel.launch(stream, kernel.capacity(stream), divide_up(items, kItemsPerBlock), 1,
                kItemsPerBlock, 0, step, items);
}

}  // namespace specdec::cuda
