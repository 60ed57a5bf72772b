// The device and the stream of a launch, and whether it is being captured in a graph.
#pragma once

#include <optional>

#include "core/launch.h"
#include "cuda/runtime/driver.h"

namespace specdec::cuda {

// Where a launch goes. Its device is the current one for as long as this lives.
class Stream {
 public:
  explicit Stream(const Launch& launch) : launch(launch) {
    check(cudaGetDevice(&before_), "finding the current device");
    CUcontext context = nullptr;  // a new thread has none
    SPECDEC_DRIVER(cuCtxGetCurrent)(&context);
    if (before_ != launch.device || !context)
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

}  // namespace specdec::cuda
