// What the verification kernel needs to run on vLLM's layout.
#pragma once

#include "engines/vllm/args.h"
#include "ops/verify/launch.cuh"

namespace specdec::cuda {

template <class Traits>
struct Inputs<Traits, VllmArgs> {
  // The plugin does not use dependent launch.
  SPECDEC_INLINE static void await(const VllmArgs&, const char*) {}

  SPECDEC_INLINE static Request fetch(const VllmArgs& args, uint32_t item, Node* nodes) {
    const Setting setting = LaneValues<Traits>::own_setting(args);
    const auto settings_of = [&](int64_t slot) {
      return LaneValues<Traits>{setting.at(slot).load()};
    };
    return read_request<WarpLanes>(args, item, nodes, settings_of, LaneValues<Traits>::kNames);
  }
};

}  // namespace specdec::cuda
