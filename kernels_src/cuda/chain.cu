#include "cuda/verify_launch.cuh"

namespace specdec {

void run(const VerifyArgs& args, const Launch& launch) {
  using namespace cuda;
  const bool with_q = args.draft.first.data;
  const bool block = with_q && args.rule == Rule::kBlock;
  const bool general = args.has_extras || (args.has_filters && block);
  if (general && with_q) return launch_verify<kUsesQ | kUsesExtras>(args, launch);
  if (general) return launch_verify<kUsesExtras>(args, launch);
  if (args.has_filters && with_q) return launch_verify<kUsesQ | kUsesFilters>(args, launch);
  if (args.has_filters) return launch_verify<kUsesFilters>(args, launch);
  if (!with_q) return launch_verify<0>(args, launch);
  if (block) return launch_verify<kUsesQ | kUsesBlockRule>(args, launch);
  launch_verify<kUsesQ>(args, launch);
}

}  // namespace specdec
