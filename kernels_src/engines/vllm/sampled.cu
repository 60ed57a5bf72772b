// vLLM's steps with sampled drafts.

#include "engines/vllm/inputs.cuh"

namespace specdec {

void run(const VllmArgs& args, const Launch& launch) {
  using namespace cuda;
  if (args.rule == Rule::kBlock)
    return launch_verify<kUsesQ | kUsesFilters | kUsesBlockRule>(args, launch);
  launch_verify<kUsesQ | kUsesFilters>(args, launch);
}

}  // namespace specdec
