// The largest kernel, apart, so that it compiles beside the others.
#include "cuda/verify_launch.cuh"

template void specdec::cuda::launch_verify<true, true>(const VerifyArgs&, const Launch&);
