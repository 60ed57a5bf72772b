#include "cuda/verify_launch.cuh"

namespace specdec {

void run(const VerifyArgs& args, const Launch& launch) {
  using cuda::launch_verify;
  const bool with_q = args.draft.first.data;
  if (args.has_extras) {
    (with_q ? launch_verify<true, true> : launch_verify<false, true>)(args, launch);
  } else {
    (with_q ? launch_verify<true, false> : launch_verify<false, false>)(args, launch);
  }
}

}  // namespace specdec
