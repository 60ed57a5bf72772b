// The host's side of a launch: errors, the current device, and what a kernel may use there.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>

#include "core/launch.h"

namespace specdec::cuda {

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

// Where a launch goes. Its device is the current one for as long as this lives.
class Stream {
 public:
  explicit Stream(const Launch& launch) : launch(launch) {
    check(cudaGetDevice(&before_), "finding the current device");
    if (before_ != launch.device)
      check(cudaSetDevice(launch.device), "selecting the tensors' device");
  }
  ~Stream() {
    if (before_ != launch.device) cudaSetDevice(before_);
  }

  const Launch& launch;

  cudaStream_t handle() const { return static_cast<cudaStream_t>(launch.stream); }

  // The graph that the launch would be recorded in, or null if it would run.
  cudaGraph_t graph_in_capture() {
    if (!graph_) graph_ = ask_about_capture();
    return *graph_;
  }

 private:
  cudaGraph_t ask_about_capture() const {
    if (!handle()) return nullptr;  // the default stream cannot be captured
    cudaStreamCaptureStatus status;
    cudaGraph_t graph = nullptr;
    check(cudaStreamGetCaptureInfo(handle(), &status, nullptr, &graph),
          "asking about graph capture");
    if (status == cudaStreamCaptureStatusInvalidated) {
      check(cudaErrorStreamCaptureInvalidated, "capturing a launch");
    }
    return status == cudaStreamCaptureStatusActive ? graph : nullptr;
  }

  int before_ = 0;
  std::optional<cudaGraph_t> graph_;
};

// Permits set-up calls that are not stream work while some stream is being captured.
class OutsideCapture {
 public:
  OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The most that a block can have on sm_86, sm_89 and sm_120, which have the least.
constexpr size_t kSharedBytes = 99 << 10;

constexpr int kMaxTeamBlocks = 16;

// What one kernel can count on, on one device.
struct Capacity {
  bool from_sm90;  // the kernel was built with clusters and programmatic dependent launch
  int processors;
  int warps;        // resident on one processor
  int block_warps;  // at most
  int team_blocks;  // at most

  // Clusters cannot use the processors that are left over in each group. By log2 of their size.
  int reachable[5];

  int64_t resident_teams(int blocks, int team_warps) const {
    return int64_t(reachable[31 - __builtin_clz(blocks)]) * (warps / team_warps) / blocks;
  }
};

template <class... Args>
class Kernel {
 public:
  explicit Kernel(void (*entry)(Args...)) : entry_(entry) {}

  Capacity capacity(const Stream& stream) {
    const int device = stream.launch.device;
    const std::lock_guard<std::mutex> lock(mutex_);
    const auto known = capacities_.find(device);
    return known != capacities_.end() ? known->second : capacities_[device] = measure(device);
  }

  // A stream that is limited to part of the device may not have room for a team. Teams are then
  // halved until it has, which every kernel has to allow for.
  void launch(Stream& stream, const Capacity& capacity, int64_t teams, int team_blocks, int warps,
              size_t shared_bytes, const Args&... args) const {
    // Asking takes long, and being refused is rare. But a refusal could end a capture.
    if (team_blocks > 1 && stream.graph_in_capture()) {
      const int most = largest_team(warps, shared_bytes, stream.handle());
      while (team_blocks > most) team_blocks /= 2;
    }
    for (;; team_blocks /= 2) {
      cudaLaunchAttribute attributes[2]{};
      cudaLaunchConfig_t config{dim3(teams * team_blocks), dim3(warps * 32), shared_bytes,
                                stream.handle(),           attributes,       0};
      if (team_blocks > 1) {
        attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
        attributes[config.numAttrs++].val.clusterDim = {unsigned(team_blocks), 1, 1};
      }
      if (stream.launch.pdl != Pdl::kOff && capacity.from_sm90) {
        attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
        attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
      }
      const cudaError_t error = cudaLaunchKernelEx(&config, entry_, args...);
      if (error != cudaErrorInvalidClusterSize || team_blocks == 1) {
        return check(error, "launching a kernel");
      }
      cudaGetLastError();
    }
  }

 private:
  int largest_team(int warps, size_t shared_bytes, cudaStream_t stream) const {
    const OutsideCapture outside;
    const cudaLaunchConfig_t config{dim3(kMaxTeamBlocks), dim3(warps * 32), shared_bytes, stream};
    int blocks = 0;
    check(cudaOccupancyMaxPotentialClusterSize(&blocks, entry_, &config),
          "finding the largest cluster");
    return std::clamp(blocks, 1, kMaxTeamBlocks);
  }

  Capacity measure(int device) const {
    const OutsideCapture outside;
    const auto attribute = [&](cudaDeviceAttr which) {
      int value = 0;
      check(cudaDeviceGetAttribute(&value, which, device), "reading the device's properties");
      return value;
    };
    cudaFuncAttributes kernel;
    check(cudaFuncGetAttributes(&kernel, entry_), "loading a kernel");
    const int shared = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - kernel.sharedSizeBytes;
    check(cudaFuncSetAttribute(entry_, cudaFuncAttributeMaxDynamicSharedMemorySize, shared),
          "raising a kernel's shared memory");
    constexpr int kWarps = 4;  // one for each of a processor's schedulers
    int blocks = 0;
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, entry_, kWarps * 32, 0),
          "finding a kernel's occupancy");
    Capacity capacity{kernel.ptxVersion >= 90, attribute(cudaDevAttrMultiProcessorCount),
                      blocks * kWarps, kernel.maxThreadsPerBlock / 32, 1};
    if (capacity.from_sm90 && attribute(cudaDevAttrClusterLaunch)) {
      if (cudaFuncSetAttribute(entry_, cudaFuncAttributeNonPortableClusterSizeAllowed, 1)) {
        cudaGetLastError();  // then the query below gives the portable size
      }
      capacity.team_blocks = largest_team(capacity.block_warps, 0, nullptr);
    }
    capacity.reachable[0] = capacity.processors;
    for (int bits = 1; 1 << bits <= capacity.team_blocks; ++bits) {
      // With all the shared memory, a block has its processor to itself.
      cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
      cluster.val.clusterDim = {1u << bits, 1, 1};
      const cudaLaunchConfig_t config{dim3(1 << bits), dim3(32), size_t(shared),
                                      nullptr,         &cluster, 1};
      int clusters = 0;
      check(cudaOccupancyMaxActiveClusters(&clusters, entry_, &config),
            "counting the clusters that fit");
      capacity.reachable[bits] = clusters << bits;
    }
    return capacity;
  }

  void (*entry_)(Args...);
  std::mutex mutex_;
  std::map<int, Capacity> capacities_;
};

}  // namespace specdec::cuda
