// Chains of sampled drafts.

#include "ops/verify/launch.cuh"

namespace specdec {
namespace cuda {

// They have a translation unit of their own, so that two cores share the compile.
extern template void launch_verify<kUsesQ | kUsesFilters>(const VerifyArgs&, const Launch&);
extern template void launch_verify<kUsesQ | kUsesOptions>(const VerifyArgs&, const Launch&);

}  // namespace cuda

void run(const VerifyArgs& args, const Launch& launch) {
  using namespace cuda;
  const bool block = args.rule == Rule::kBlock;
  if (args.has_options || (args.has_filters && block))
    return launch_verify<kUsesQ | kUsesOptions>(args, launch);
  if (args.has_filters) return launch_verify<kUsesQ | kUsesFilters>(args, launch);
  if (block) return launch_verify<kUsesQ | kUsesBlockRule>(args, launch);
  launch_verify<kUsesQ>(args, launch);
}

}  // namespace specdec
