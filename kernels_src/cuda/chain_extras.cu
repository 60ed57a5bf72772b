#include "cuda/verify_launch.cuh"

namespace specdec::cuda {

template void launch_verify<kUsesExtras>(const VerifyArgs&, const Launch&);

}  // namespace specdec::cuda
