#include "cuda/runtime/for_each_item.cuh"
#include "engines/vllm/tasks.h"
#include "ops/verify/launch.h"

namespace specdec {

void run(const VllmArgs& args, const Launch& launch) { cuda::launch_verify(args, launch); }

void run(const VllmTask& any, int64_t items, const Launch& launch) {
  std::visit([&](const auto& task) { cuda::for_each_item(task, items, launch); }, any);
}

}  // namespace specdec
