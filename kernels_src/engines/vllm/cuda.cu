#include "cuda/runtime/for_each_item.cuh"
#include "engines/vllm/args.h"

namespace specdec {

void run(const VllmCopy& copy, int64_t items, const Launch& launch) {
  cuda::for_each_item(copy, items, launch);
}

}  // namespace specdec
