// One block to a request. All its warps take every step of the walk, and share the reading of a
// row.

#include "cuda/runtime/kernel.h"
#include "cuda/warp/team.cuh"
#include "ops/from_probs/verifier.h"

namespace specdec {
namespace cuda {

// The `Lanes` of ops/from_probs/inverse_cdf.h. Each warp answers `first` and `sum` for itself, and
// whatever writes has a barrier on either side.
struct BlockLanes : WarpLanes {
  template <class Action>
  SPECDEC_INLINE static void each(int count, Action action) {
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += blockDim.x) action(i);
    __syncthreads();
  }

  template <class T>
  SPECDEC_INLINE static void store(T& place, const T& value) {
    each(1, [&](int) { place = value; });
  }

  template <class Share>
  SPECDEC_INLINE static void weigh(float* masses, int count, Share share) {
    __syncthreads();
#pragma unroll 1
    for (int part = warp_id(); part < count; part += blockDim.x / kLanes) {
      const float mass = warp_sum(share(part, lane_id()));
      if (lane_id() == 0) masses[part] = mass;
    }
    __syncthreads();
  }
};

template <Provided kProvided>
__global__ void __maxnreg__(64) from_probs_kernel(const __grid_constant__ FromProbsArgs args) {
  extern __shared__ Node scratch[];
  wait_for_inputs(args.tokens.data, args.next_sibling.data, args.picks.data, args.out_rows.data);
  FromProbsRequest<BlockLanes, kProvided>(args, blockIdx.x, scratch).verify();
}

// The same for a chain of picks that fits a warp, where setting up a walk would take longer than
// the launch: each lane has one node, and the first that is not followed by its pick is the last.
__global__ void short_chain_kernel(const __grid_constant__ FromProbsArgs args) {
  const int64_t index = blockIdx.x;
  const int node = min(lane_id(), args.max_depth), flat_row = int(index * args.nodes + node);
  const Cell pick_cell = args.picks.at(index, node);
  const Cell draft_cell =
      node < args.max_depth ? args.tokens.at(index, node) : Cell{nullptr, {~0u, 0, false}};
  int32_t *next = args.out_next.at(index, node), *row = args.out_rows.at(index, node),
          *accepted = args.out_accepted.cells.at(index, 0);
  wait_for_inputs(pick_cell.address, draft_cell.address, next, row, accepted);
  const Number pick = pick_cell.load(), draft = draft_cell.load();
  const bool is_token = uint64_t(pick.integer()) < uint64_t(args.token_limit);
  const uint32_t ends = __ballot_sync(kAllLanes, !is_token || pick.integer() != draft.integer());
  if (ends & ((1u << lane_id()) - 1)) return;
  *next = is_token ? pick.low : 0;
  *row = flat_row;
  if (ends >> lane_id() & 1) *accepted = node;
}

}  // namespace cuda

void run(const FromProbsArgs& args, const Launch& launch) {
  using namespace cuda;
  static_assert(FromProbsScratch::bytes(kMaxNodes) <= kSharedBytes);
  static Kernel<FromProbsArgs> kernels[] = {Kernel(from_probs_kernel<Provided::kPicks>),
                                            Kernel(from_probs_kernel<Provided::kTarget>),
                                            Kernel(from_probs_kernel<Provided::kBoth>)};
  static Kernel short_chain(short_chain_kernel);
  Stream stream(launch);
  if (args.provided == Provided::kPicks && !args.first_child.data && args.max_depth < kLanes) {
    const Capacity capacity = short_chain.capacity(stream);
    return short_chain.launch(stream, capacity, {args.requests, 1, 1}, args);
  }
  auto& kernel = kernels[int(args.provided)];
  const Capacity capacity = kernel.capacity(stream);
  // A warp for each part of the row, or half as many, so that two requests share a processor and
  // one reads while the other walks.
  const int most = args.requests > capacity.processors ? Parts::kCount / 2 : Parts::kCount;
  const int64_t useful = args.provided == Provided::kPicks ? divide_up(args.nodes, kLanes)
                                                           : tile_count(args.token_limit);
  const int warps = launch.schedule.warps ? launch.schedule.warps : std::min<int>(useful, most);
  kernel.launch(stream, capacity,
                {args.requests, 1, std::min(warps, capacity.block_warps),
                 FromProbsScratch::bytes(args.nodes)},
                args);
}

}  // namespace specdec
