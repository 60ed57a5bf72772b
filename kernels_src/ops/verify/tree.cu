// Trees of fixed drafts.

#include "ops/verify/launch.cuh"

namespace specdec {
namespace cuda {

// It has a translation unit of its own, so that two cores share the compile.
extern template void launch_verify<kUsesTrees | kUsesOptions>(const VerifyArgs&, const Launch&);

}  // namespace cuda

void run(const VerifyArgs& args, const Launch& launch) {
  using namespace cuda;
  if (args.has_options) return launch_verify<kUsesTrees | kUsesOptions>(args, launch);
  if (args.has_filters) return launch_verify<kUsesTrees | kUsesFilters>(args, launch);
  launch_verify<kUsesTrees>(args, launch);
}

}  // namespace specdec
