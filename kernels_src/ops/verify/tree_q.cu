// Trees of sampled drafts.

#include "ops/verify/launch.cuh"

namespace specdec {

void run(const VerifyArgs& args, const Launch& launch) {
  using namespace cuda;
  launch_verify<kUsesTrees | kUsesQ | kUsesOptions>(args, launch);
}

}  // namespace specdec
