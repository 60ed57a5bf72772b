// vLLM's steps with fixed drafts, or with none.

#include "engines/vllm/inputs.cuh"

namespace specdec {

void run(const VllmArgs& args, const Launch& launch) {
  using namespace cuda;
  if (args.has_filters) return launch_verify<kUsesFilters>(args, launch);
  launch_verify<0>(args, launch);
}

}  // namespace specdec
