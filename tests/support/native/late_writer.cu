// A producer that lets the next kernel start at once, and writes its outputs only 1 ms later.
#include <stdint.h>

__global__ void write_late(uint32_t* to, const uint32_t* from, int64_t words) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  for (int i = 0; i < 100; ++i) __nanosleep(10000);
  for (int64_t i = threadIdx.x; i < words; i += blockDim.x) to[i] = from[i];
}

extern "C" __attribute__((visibility("default"))) int copy_late(uint32_t* to, const uint32_t* from,
                                                                int64_t words, void* stream) {
  write_late<<<1, 1024, 0, static_cast<cudaStream_t>(stream)>>>(to, from, words);
  return cudaGetLastError();
}
