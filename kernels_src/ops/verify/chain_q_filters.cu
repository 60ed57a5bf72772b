#include "ops/verify/launch.cuh"

namespace specdec::cuda {

template void launch_verify<kUsesQ | kUsesFilters>(const VerifyArgs&, const Launch&);
template void launch_verify<kUsesQ | kUsesOptions>(const VerifyArgs&, const Launch&);

}  // namespace specdec::cuda
