// Compiled to a cubin for each variant of variant.h, whose number is SPECDEC_VARIANT.
#include "ops/verify/kernel.cuh"

SPECDEC_VERIFY_KERNEL(specdec::VerifyArgs)
