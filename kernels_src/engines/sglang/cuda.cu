#include "cuda/runtime/for_each_item.cuh"
#include "engines/sglang/args.h"

namespace specdec {

void run(const SglangTask& any, int64_t items, const Launch& launch) {
  std::visit([&](const auto& task) { cuda::for_each_item(task, items, launch); }, any);
}

}  // namespace specdec
