#include "cuda/runtime/for_each_item.cuh"
#include "engines/vllm/args.h"
#include "ops/verify/launch.h"

namespace specdec {

void run(const VllmArgs& args, const Launch& launch) { cuda::launch_verify(args, launch); }

void run(const VllmCopy& copy, int64_t items, const Launch& launch) {
  cuda::for_each_item(copy, items, launch);
}

}  // namespace specdec
