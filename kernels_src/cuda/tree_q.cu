// Trees of sampled drafts.

#include "cuda/verify_launch.cuh"

namespace specdec {

void run(const VerifyArgs& args, const Launch& launch) {
  using namespace cuda;
  launch_verify<kUsesTrees | kUsesQ | kUsesExtras>(args, launch);
}

}  // namespace specdec
