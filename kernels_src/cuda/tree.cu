#include "cuda/verify_launch.cuh"

namespace specdec {

void run(const VerifyArgs& args, const Launch& launch) {
  using namespace cuda;
  if (args.draft.first.data) return launch_verify<kUsesTrees | kUsesQ | kUsesExtras>(args, launch);
  if (args.has_extras) return launch_verify<kUsesTrees | kUsesExtras>(args, launch);
  if (args.has_filters) return launch_verify<kUsesTrees | kUsesFilters>(args, launch);
  launch_verify<kUsesTrees>(args, launch);
}

}  // namespace specdec
