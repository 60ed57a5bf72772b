// A block that describes the row of one emitted token. It is launched after the verification, with
// a block for each token that could have been emitted.
#pragma once

#include "cuda/passes/leader.cuh"
#include "cuda/passes/reader.cuh"
#include "ops/logprobs/describe.h"
#include "ops/verify/inputs.cuh"
#include "ops/verify/verifier.h"

namespace specdec::cuda {

// A leader that also merges its readers' lists. Its team is one block.
template <class Tile, class Traits>
class ListingLeader : public Leader<Tile, Traits> {
 public:
  SPECDEC_INLINE ListingLeader(const Batch& batch, SharedStorage<true>& shared, float* staging)
      : Leader<Tile, Traits>(batch, shared), staging_(staging) {
    this->discard_preloaded_tiles();
  }

  SPECDEC_INLINE int likeliest(const Pass& pass, const Survey& survey) {
    WarpLanes::store(shared_survey(), survey);
    this->start(pass);
    block_sync();
    list_ = TopList(survey.listed);
    int counted = 0;
    const int readers = min(int(blockDim.x) / kLanes - 1, stripe_count(pass.p.row.size));
#pragma unroll 1
    for (int reader = 0; reader < readers; ++reader) {
      const auto& own = *reinterpret_cast<const TopList::Stored*>(staging_ + reader * kTileSize);
      list_.merge(own);
      counted += own.counted;
    }
    return counted;
  }

  template <class Action>
  SPECDEC_INLINE void each_likeliest(Action action) const {
    list_.each(action);
  }

 private:
  const float* staging_;
  TopList list_{0};
};

template <class Tile, class Traits, class Args>
SPECDEC_INLINE void describe_row(const Args& args) {
  __shared__ SharedStorage<true> shared;
  __shared__ Request request;
  extern __shared__ Node nodes[];
  const uint32_t index = blockIdx.x / args.nodes;
  float* staging = Scratch::staging(nodes, args);
  wait_for_inputs();
  let_next_kernel_start(args.releases_early);
  const Emitted emitted = emitted_at(args, index, blockIdx.x - index * args.nodes);
  if (emitted.token < 0) {
    if (warp_id() == 0) complete_description<WarpLanes>(args, emitted);
    return;
  }
  if (warp_id() > 0) return Reader<Tile, Traits>(args, shared, staging).serve({});

  shared.clear();
  WarpLanes::store(request, Inputs<Traits, Args>::fetch(args, index, nodes));
  ListingLeader<Tile, Traits> leader(args, shared, staging);
  RowDescriber(args, args.logprobs, request, leader, emitted).write();
  leader.dismiss_readers();
  complete_description<WarpLanes>(args, emitted);
}

}  // namespace specdec::cuda
