#include "cuda/tiles/edited_tile.cuh"
#include "ops/propose/list_proposer.h"
#include "ops/verify/inputs.cuh"
#include "ops/verify/launch.h"

namespace specdec {
namespace cuda {

// A block for each row. Its second warp loads the list while the first fetches the request.
template <int kFeatures>
__global__ void __launch_bounds__(2 * kLanes)
    list_kernel(const __grid_constant__ ListProposeArgs args) {
  using OwnTraits = Traits<kFeatures>;
  __shared__ ListScratch scratch;
  extern __shared__ __align__(16) Node nodes[];
  const uint32_t index = blockIdx.x / args.rows;
  const int row = blockIdx.x - index * args.rows;
  if (warp_id() > 0) {
    wait_for_inputs();
    ListProposer<WarpLanes>::load(args, index, row, scratch);
    return block_sync();
  }
  int64_t node;
  const auto with_edits = [&](int64_t slot, bool is_spoiled, SettingValues& values) {
    node = args.node_of(index, row);
    if constexpr (OwnTraits::kEdits)
      read_edits<WarpLanes>(args, slot, node, nodes, is_spoiled, values, shared_edits());
  };
  const Request request = Inputs<OwnTraits, ProposeArgs>::fetch(args, index, nodes, with_edits);
  block_sync();
  ListProposer<WarpLanes>(args, request, row, node, scratch)
      .propose(OwnTraits::kEdits ? &shared_edits() : nullptr);
}

}  // namespace cuda

void run(const ListProposeArgs& args, const Launch& launch) {
  using namespace cuda;
  static Kernel plain(list_kernel<kProposal>), edited(list_kernel<kEditedProposal>);
  auto& kernel = args.has_edits ? edited : plain;
  Stream stream(launch);
  kernel.launch(stream, kernel.capacity(stream),
                {args.requests * args.rows, 1, 2, Scratch::bytes(args)}, args);
}

void run(const ProposeArgs& args, const Launch& launch) {
  using namespace cuda;
  const int features = args.has_edits ? kEditedProposal : kProposal;
  const char* cubin = Cubins::supplied().serving(features * kPackings + int(packing_of(args)));
  Kernel<ProposeArgs, Plan>& kernel = kernel_in<ProposeArgs>(cubin, "specdec_propose");
  Stream stream(launch);
  const Capacity capacity = kernel.capacity(stream);

  const int64_t rows = args.requests * args.rows;
  const int stripes = stripe_count(args.target.first.size);
  Schedule s =
      as_forced(choose_resident(args, rows, stripes, capacity), stripes, capacity, launch.schedule);
  Plan plan{};
  const size_t shared_bytes = fit_staging(args, capacity, s, plan);
  kernel.launch(stream, capacity, {rows, s.blocks, s.warps + 1, shared_bytes}, args, plan);
}

}  // namespace specdec
