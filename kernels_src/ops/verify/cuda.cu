#include "ops/verify/launch.h"

namespace specdec {

void run(const VerifyArgs& args, const Launch& launch) { cuda::launch_verify(args, launch); }

}  // namespace specdec
