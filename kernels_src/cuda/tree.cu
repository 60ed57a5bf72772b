#include "cuda/verify_launch.cuh"

namespace specdec {

void run(const VerifyArgs& args, const Launch& launch) {
  using namespace cuda;
  if (args.draft.first.data) return launch_verify<kTrees | kWithQ | kExtras>(args, launch);
  if (args.has_extras) return launch_verify<kTrees | kExtras>(args, launch);
  launch_verify<kTrees>(args, launch);
}

}  // namespace specdec
