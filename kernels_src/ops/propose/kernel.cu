// Proposes with a team for each row. Like ops/verify/kernel.cu, it is compiled for each variant.
#include "cuda/passes/leader.cuh"
#include "cuda/passes/reader.cuh"
#include "cuda/tiles/any_tile.cuh"
#include "ops/propose/proposer.h"
#include "ops/verify/inputs.cuh"
#include "ops/verify/plan.h"
#include "ops/verify/variant.h"

namespace specdec::cuda {

using OwnTraits = Traits<SPECDEC_VARIANT / kPackings>;
using OwnTile = TileFor<Packing(SPECDEC_VARIANT % kPackings)>;

constexpr int kRegisters = OwnTraits::kEdits || OwnTile::kAnyRow ? 96 : 72;

SPECDEC_INLINE void read_rows(const ProposeArgs& args, uint32_t index, int row,
                              SharedStorage<true>& shared, EditRoom* staging) {
  FirstRows first{args.target.at(index, row).data, nullptr, args.allowed.at(index, row).data};
  wait_for_inputs(first.p);
  let_next_kernel_start(args.releases_early);
  if (OwnTraits::kEdits) first.slot = span_of(args, index).slot;
  Reader<OwnTile, OwnTraits>(args, shared, staging).serve(first, args.edit_tables.history);
}

SPECDEC_INLINE void lead(const ProposeArgs& args, uint32_t index, int row,
                         SharedStorage<true>& shared, Node* nodes) {
  __shared__ Request request;
  __shared__ ProposerScratch scratch;
  shared.clear();
  shared_list().clear();
  int64_t node;
  const auto with_edits = [&](int64_t slot, bool is_spoiled, SettingValues& values) {
    node = args.node_of(index, row);
    if constexpr (OwnTraits::kEdits)
      read_edits<WarpLanes>(args, slot, node, nodes, is_spoiled, values, shared_edits());
  };
  WarpLanes::store(request, Inputs<OwnTraits, ProposeArgs>::fetch(args, index, nodes, with_edits));
  Leader<OwnTile, OwnTraits> leader(args, shared);
  Proposer proposer(args, request, row, node, leader, scratch);
  proposer.read_row();
  leader.dismiss_readers();
  if (Team().rank == 0) proposer.write();
}

extern "C" __global__ void __maxnreg__(kRegisters)
    specdec_propose(const __grid_constant__ ProposeArgs args, const __grid_constant__ Plan plan) {
  __shared__ SharedStorage<true> shared;
  extern __shared__ __align__(16) Node nodes[];
  const Team team;
  shared.exchange.open(team);
  const uint32_t index = team.index / args.rows;
  const int row = team.index - index * args.rows;
  shared.exchange.await_team(team);
  warp_id() > 0 ? read_rows(args, index, row, shared, plan.staging(nodes))
                : lead(args, index, row, shared, nodes);
}

}  // namespace specdec::cuda
