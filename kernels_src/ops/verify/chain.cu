// Chains of fixed drafts, and `sample`.

#include "ops/verify/launch.cuh"

namespace specdec {
namespace cuda {

// It has a translation unit of its own, so that two cores share the compile.
extern template void launch_verify<kUsesOptions>(const VerifyArgs&, const Launch&);

}  // namespace cuda

void run(const VerifyArgs& args, const Launch& launch) {
  using namespace cuda;
  if (args.has_options) return launch_verify<kUsesOptions>(args, launch);
  if (args.has_filters) return launch_verify<kUsesFilters>(args, launch);
  launch_verify<0>(args, launch);
}

}  // namespace specdec
