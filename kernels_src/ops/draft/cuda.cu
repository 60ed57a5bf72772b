#include "ops/verify/launch.cuh"

namespace specdec {

void run(const VerifyArgs& args, const Launch& launch) {
  cuda::launch_verify<cuda::kUsesDraws>(args, launch);
}

}  // namespace specdec
