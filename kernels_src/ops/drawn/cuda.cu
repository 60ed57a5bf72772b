#include "cuda/runtime/for_each_item.cuh"
#include "ops/drawn/args.h"

namespace specdec {

void run(const DrawnTask& any, int64_t items, const Launch& launch) {
  std::visit([&](const auto& task) { cuda::for_each_item(task, items, launch); }, any);
}

}  // namespace specdec
