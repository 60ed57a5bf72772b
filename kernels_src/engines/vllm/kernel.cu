// The verification kernel on vLLM's layout. Like ops/verify/kernel.cu, it is compiled per variant.
#include "engines/vllm/args.h"
#include "ops/verify/kernel.cuh"

namespace specdec::cuda {

template <class Traits>
struct Inputs<Traits, VllmArgs> {
  // The plugin does not use dependent launch.
  SPECDEC_INLINE static FirstRows first_rows(const VllmArgs& args, uint32_t item, int node) {
    const Span span = span_of(args, item);
    if (Traits::kTakesLists) prefetch_list(args, span.slot, node);
    const char* p = node < span.rows ? args.target.at(0, span.first_row + node).data : nullptr;
    return {p, nullptr, nullptr, span.slot};
  }

  SPECDEC_INLINE static Request fetch(const VllmArgs& args, uint32_t item, Node* nodes) {
    const Setting setting = LaneValues<Traits>::own_setting(args);
    const auto settings_of = [&](int64_t slot) {
      return LaneValues<Traits>{setting.at(slot).load()};
    };
    Edits* edits = nullptr;
    if constexpr (Traits::kEdits) edits = &shared_edits();
    return read_request<WarpLanes>(args, item, nodes, edits, settings_of,
                                   LaneValues<Traits>::kNames);
  }
};

}  // namespace specdec::cuda

SPECDEC_VERIFY_KERNEL(specdec::VllmArgs)
