#include "cuda/verify_launch.cuh"

namespace specdec {

void run(const VerifyArgs& args, const Launch& launch) {
  using namespace cuda;
  const bool with_q = args.draft.first.data;
  if (args.has_extras && with_q) return launch_verify<kUsesQ | kUsesExtras>(args, launch);
  if (args.has_extras) return launch_verify<kUsesExtras>(args, launch);
  if (!with_q) return launch_verify<0>(args, launch);
  if (args.rule == Rule::kBlock) return launch_verify<kUsesQ | kUsesBlockRule>(args, launch);
  launch_verify<kUsesQ>(args, launch);
}

}  // namespace specdec
