// A block that describes the row of one emitted token. It is launched after the verification, with
// a block for each token that could have been emitted.
#pragma once

#include "cuda/passes/leader.cuh"
#include "cuda/passes/reader.cuh"
#include "ops/logprobs/describe.h"
#include "ops/verify/inputs.cuh"
#include "ops/verify/plan.h"

namespace specdec::cuda {

// Takes the row's statistics from the verification's notes, if there are any.
template <class Tile, class Traits>
class NotedLeader : public Leader<Tile, Traits> {
 public:
  using Base = Leader<Tile, Traits>;

  SPECDEC_INLINE NotedLeader(const Batch& batch, SharedStorage<true>& shared, const Summary* notes)
      : Base(batch, shared), notes_(notes) {
    this->discard_preloaded_tiles();
  }

  SPECDEC_INLINE void start(const Pass& pass) {
    if (!is_noted(pass)) Base::start(pass);
  }

  SPECDEC_INLINE Reductions finish(const Pass& pass) {
    if (is_noted(pass)) return {this->finish_from(notes_, pass.p.scale), {}};
    return Base::finish(pass);
  }

 private:
  SPECDEC_INLINE bool is_noted(const Pass& pass) const {
    return notes_ && pass.kind == Pass::kRowStats && !pass.p.mending.found;
  }

  const Summary* notes_;
};

template <class Tile, class Traits, class Args>
SPECDEC_INLINE void describe_row(const Args& args, const Plan& plan) {
  __shared__ SharedStorage<true> shared;
  __shared__ Request request;
  __shared__ Summary notes[kStripes];
  extern __shared__ __align__(16) Node nodes[];
  const uint32_t item = blockIdx.x / args.nodes, index = args.logprobs.request_of(item);
  if (warp_id() == 0) {
    shared.clear();
    shared_list().clear();
  }
  wait_for_inputs();
  let_next_kernel_start(args.releases_early);
  const Emitted emitted = emitted_at(args, index, blockIdx.x - item * args.nodes);
  if (warp_id() == 0) {
    WarpLanes::store(request, Inputs<Traits, Args>::fetch(args, index, nodes));
  } else if (args.notes.data && (emitted.token >= 0) & (span_of(args, index).rows > 0)) {
    const Summary* stored = reinterpret_cast<const Summary*>(args.notes.at(index, emitted.node));
    const int stripes = stripe_count(args.target.first.size);
    for (int i = threadIdx.x - kLanes; i < stripes; i += blockDim.x - kLanes) notes[i] = stored[i];
  }
  if (emitted.token >= 0) {
    block_sync();
    if (warp_id() > 0) return Reader<Tile, Traits>(args, shared, plan.staging(nodes)).serve({}, {});
    NotedLeader<Tile, Traits> leader(args, shared, args.notes.data ? notes : nullptr);
    RowDescriber(args, args.logprobs, request, leader, emitted).write();
    leader.dismiss_readers();
  }
  if (warp_id() == 0) complete_description<WarpLanes>(args, emitted);
}

}  // namespace specdec::cuda
