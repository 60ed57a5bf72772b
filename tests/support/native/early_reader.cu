// A consumer that is launched as a dependent, and does not wait for the kernel before it.
#include <cuda_runtime.h>
#include <stdint.h>

__global__ void read_early(uint32_t* to, const uint32_t* from, int64_t words) {
  const int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < words) to[i] = __ldcg(from + i);
}

extern "C" __attribute__((visibility("default"))) int copy_early(uint32_t* to, const uint32_t* from,
                                                                 int64_t words, void* stream) {
  cudaLaunchAttribute dependent{cudaLaunchAttributeProgrammaticStreamSerialization};
  dependent.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3((words + 127) / 128),         dim3(128),  0,
                                  static_cast<cudaStream_t>(stream), &dependent, 1};
  return cudaLaunchKernelEx(&config, read_early, to, from, words);
}
