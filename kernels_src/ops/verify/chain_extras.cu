#include "ops/verify/launch.cuh"

namespace specdec::cuda {

template void launch_verify<kUsesOptions>(const VerifyArgs&, const Launch&);

}  // namespace specdec::cuda
