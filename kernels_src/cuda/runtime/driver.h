// Calls into CUDA, with their errors as exceptions.
//
// Kernels are loaded and launched through the driver, because the runtime can load a cubin only
// from CUDA 12.8 on. The driver is opened at its first use, so that a module loads where there is
// none.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>
#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace specdec::cuda {

inline void* driver_symbol(const char* name) {
  void* symbol = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  if (!symbol) throw std::runtime_error(std::string("specdec_jit: the CUDA driver lacks ") + name);
  return symbol;
}

// For functions whose symbol has no version suffix.
#define SPECDEC_DRIVER(name)                                                              \
  [] {                                                                                    \
    static const auto function = reinterpret_cast<decltype(&name)>(driver_symbol(#name)); \
    return function;                                                                      \
  }()

inline void check(CUresult error, const char* doing) {
  if (error == CUDA_SUCCESS) return;
  const char* text = nullptr;
  SPECDEC_DRIVER(cuGetErrorString)(error, &text);
  throw std::runtime_error(std::string("specdec_jit: ") + doing +
                           " failed: " + (text ? text : "unknown error"));
}

inline void check(cudaError_t error, const char* doing) {
  if (error == cudaSuccess) return;
  cudaGetLastError();
  std::string text = std::string("specdec_jit: ") + doing + " failed: " + cudaGetErrorString(error);
  if (error == cudaErrorInsufficientDriver) {
    int driver = 0;
    cudaDriverGetVersion(&driver);
    text += " (the kernels were built with CUDA " + std::to_string(CUDART_VERSION / 1000) +
            ", and the driver supports CUDA " + std::to_string(driver / 1000) + ")";
  }
  throw std::runtime_error(text);
}

}  // namespace specdec::cuda
