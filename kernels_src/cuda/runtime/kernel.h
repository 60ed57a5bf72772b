// A kernel on the host: loads it, finds what it may use on a device, and launches it.
#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <mutex>

#include "cuda/runtime/capacity.h"
#include "cuda/runtime/stream.h"

namespace specdec::cuda {

// The grid of a launch.
struct Grid {
  int64_t teams;
  int team_blocks, warps;
  size_t shared_bytes;  // dynamic
};

// `Args` are the types of the kernel's parameters. Making one does not call CUDA.
template <class... Args>
class Kernel {
 public:
  // A kernel that is linked into this module.
  explicit Kernel(void (*entry)(Args...))
      : load_([entry] {
          cudaKernel_t kernel;
          check(cudaGetKernel(&kernel, reinterpret_cast<const void*>(entry)), "loading a kernel");
          return kernel;
        }) {}

  // The kernel of this name in a cubin, which has to outlive it.
  Kernel(const void* cubin, const char* name)
      : load_([=] {
          CUlibrary library;
          CUkernel kernel;
          check(SPECDEC_DRIVER(cuLibraryLoadData)(&library, cubin, nullptr, nullptr, 0, nullptr,
                                                  nullptr, 0),
                "loading a cubin");
          check(SPECDEC_DRIVER(cuLibraryGetKernel)(&kernel, library, name), "loading a kernel");
          return kernel;
        }) {}

  Capacity capacity(const Stream& stream) {
    const int device = stream.launch.device;
    const std::lock_guard<std::mutex> lock(mutex_);
    const auto known = capacities_.find(device);
    if (known != capacities_.end()) return known->second;
    const OutsideCapture outside;
    if (!kernel_) kernel_ = load_();
    const Capacity measured = measure(device);
    return capacities_[device] = measured;
  }

  // A stream that is limited to part of the device may not have room for a team. Teams are then
  // halved until it has, which every kernel has to allow for.
  void launch(Stream& stream, const Capacity& capacity, Grid grid, const Args&... args) const {
    // Asking the driver whether a team fits is slow, and it rarely does not. But a failed launch
    // could invalidate a capture, so a captured launch asks first.
    if (grid.team_blocks > 1 && stream.graph_in_capture()) {
      const int most = largest_team(grid.warps, grid.shared_bytes, stream.handle());
      while (grid.team_blocks > most) grid.team_blocks /= 2;
    }
    const bool is_dependent = stream.launch.pdl != Pdl::kOff && capacity.from_sm90;
    void* parameters[] = {const_cast<Args*>(&args)...};
    for (;; grid.team_blocks /= 2) {
      const Config config(grid, stream.handle(), is_dependent);
      const CUresult error =
          SPECDEC_DRIVER(cuLaunchKernelEx)(&config, function(), parameters, nullptr);
      if (error != CUDA_ERROR_INVALID_CLUSTER_SIZE || grid.team_blocks == 1) {
        return check(error, "launching a kernel");
      }
    }
  }

 private:
  struct Config : CUlaunchConfig {
    CUlaunchAttribute attributes[2]{};

    Config(const Grid& grid, CUstream stream, bool is_dependent = false)
        : CUlaunchConfig{unsigned(grid.teams * grid.team_blocks),
                         1,
                         1,
                         unsigned(grid.warps * 32),
                         1,
                         1,
                         unsigned(grid.shared_bytes),
                         stream,
                         attributes,
                         0} {
      if (grid.team_blocks > 1) {
        attributes[numAttrs].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
        attributes[numAttrs++].value.clusterDim = {unsigned(grid.team_blocks), 1, 1};
      }
      if (is_dependent) {
        attributes[numAttrs].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        attributes[numAttrs++].value.programmaticStreamSerializationAllowed = 1;
      }
    }
  };

  // The driver takes a kernel wherever it takes a function, and finds the context from the stream.
  CUfunction function() const { return reinterpret_cast<CUfunction>(kernel_); }

  int largest_team(int warps, size_t shared_bytes, CUstream stream) const {
    const OutsideCapture outside;
    const Config config({kMaxTeamBlocks, 1, warps, shared_bytes}, stream);
    int blocks = 0;
    check(SPECDEC_DRIVER(cuOccupancyMaxPotentialClusterSize)(&blocks, function(), &config),
          "finding the largest cluster");
    return std::clamp(blocks, 1, kMaxTeamBlocks);
  }

  Capacity measure(int device) const {
    const auto of_device = [&](cudaDeviceAttr which) {
      int value = 0;
      check(cudaDeviceGetAttribute(&value, which, device), "reading the device's properties");
      return value;
    };
    const auto of_kernel = [&](CUfunction_attribute which) {
      int value = 0;
      check(SPECDEC_DRIVER(cuKernelGetAttribute)(&value, which, kernel_, device),
            "loading a kernel");
      return value;
    };
    const auto set = [&](CUfunction_attribute which, int value) {
      return SPECDEC_DRIVER(cuKernelSetAttribute)(which, value, kernel_, device);
    };
    const int shared = of_device(cudaDevAttrMaxSharedMemoryPerBlockOptin) -
                       of_kernel(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
    check(set(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared),
          "raising a kernel's shared memory");
    Capacity capacity{of_kernel(CU_FUNC_ATTRIBUTE_PTX_VERSION) >= 90,
                      of_device(cudaDevAttrMultiProcessorCount),
                      resident_warps(),
                      of_kernel(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) / 32,
                      1,
                      shared,
                      of_device(cudaDevAttrMaxSharedMemoryPerMultiprocessor)};
    if (capacity.from_sm90 && of_device(cudaDevAttrClusterLaunch)) {
      set(CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);  // if refused, they stay smaller
      capacity.team_blocks = largest_team(capacity.block_warps, 0, nullptr);
    }
    capacity.reachable[0] = capacity.processors;
    for (int bits = 1; 1 << bits <= capacity.team_blocks; ++bits) {
      // With all the shared memory, a block has its processor to itself.
      const Config config({1, 1 << bits, 1, size_t(shared)}, nullptr);
      int clusters = 0;
      check(SPECDEC_DRIVER(cuOccupancyMaxActiveClusters)(&clusters, function(), &config),
            "counting the clusters that fit");
      capacity.reachable[bits] = clusters << bits;
    }
    return capacity;
  }

  int resident_warps() const {
    constexpr int kWarps = 4;  // one for each of a processor's schedulers
    CUfunction loaded;
    int blocks = 0;
    check(SPECDEC_DRIVER(cuKernelGetFunction)(&loaded, kernel_), "loading a kernel");
    check(SPECDEC_DRIVER(cuOccupancyMaxActiveBlocksPerMultiprocessor)(&blocks, loaded, kWarps * 32,
                                                                      0),
          "finding a kernel's occupancy");
    return blocks * kWarps;
  }

  const std::function<CUkernel()> load_;
  CUkernel kernel_ = nullptr;
  std::mutex mutex_;
  std::map<int, Capacity> capacities_;
};

}  // namespace specdec::cuda
