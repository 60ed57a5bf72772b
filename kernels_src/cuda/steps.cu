#include "cuda/runtime.h"
#include "cuda/warp.cuh"

namespace specdec {
namespace cuda {

constexpr int kItemsPerBlock = 4;

template <class OneStep>
__global__ void step_kernel(const __grid_constant__ OneStep step, int64_t items) {
  const int64_t item = int64_t(blockIdx.x) * kItemsPerBlock + warp_id();
  if (item < items) step.template apply<WarpLanes>(item);
}

template <class OneStep>
void launch_step(const OneStep& step, int64_t items, const Launch& launch) {
  Kernel(step_kernel<OneStep>)
      .launch(launch, {}, divide_up(items, kItemsPerBlock), 1, kItemsPerBlock, 0, step, items);
}

}  // namespace cuda

void run(const Step& any, int64_t items, const Launch& launch) {
  const cuda::OnDevice on_device(launch.device);
  std::visit([&](const auto& step) { cuda::launch_step(step, items, launch); }, any);
}

}  // namespace specdec
