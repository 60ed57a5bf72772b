// Chains of fixed drafts, and `sample`.

#include "cuda/verify_launch.cuh"

namespace specdec {
namespace cuda {

// It has a translation unit of its own, so that two cores share the compile.
extern template void launch_verify<kUsesExtras>(const VerifyArgs&, const Launch&);

}  // namespace cuda

void run(const VerifyArgs& args, const Launch& launch) {
  using namespace cuda;
  if (args.has_extras) return launch_verify<kUsesExtras>(args, launch);
  if (args.has_filters) return launch_verify<kUsesFilters>(args, launch);
  launch_verify<0>(args, launch);
}

}  // namespace specdec
