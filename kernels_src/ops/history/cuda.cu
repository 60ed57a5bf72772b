#include "cuda/runtime/for_each_item.cuh"
#include "ops/history/args.h"

namespace specdec {

void run(const Extension& task, int64_t items, const Launch& launch) {
  cuda::for_each_item(task, items, launch);
}

}  // namespace specdec
