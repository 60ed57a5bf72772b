// Verifies a batch in one launch.
//
// One team of blocks walks each request, and opens only the nodes that it reaches. When the batch
// is too small to keep memory busy, scout teams open the first nodes at the same time as the walker
// opens the root, and post what they find. CUDA does not promise that they run at the same time, so
// a walker waits only so long, and then goes on alone.
//
// The same kernel draws children, with a team for each row and nothing to post.
#pragma once

#include "cuda/passes/leader.cuh"
#include "cuda/passes/reader.cuh"
#include "cuda/tiles/any_tile.cuh"
#include "ops/draft/children.h"
#include "ops/verify/inputs.cuh"
#include "ops/verify/mailbox.cuh"
#include "ops/verify/verifier.h"

namespace specdec::cuda {

// A leader's work: that of the walker if its `home` node is the root, and otherwise a scout's.
template <class Traits, class Args>
SPECDEC_INLINE void verify(const Args& args, const Request& request, Leader<Traits>& leader,
                           SharedStorage<Traits::kFilters>& shared, const Team& team, Node* nodes,
                           int home, const MailboxLease& lease, uint64_t ticket) {
  Verifier<Leader<Traits>> verifier(args, request, leader, Scratch(nodes, args.nodes));
  constexpr int kWords = Traits::kOptions || (Traits::kFilters && Traits::kTakesQ)
                             ? OpenedNode::kAllWords
                         : Traits::kTakesQ ? OpenedNode::kSampledWords
                                           : OpenedNode::kFixedWords;
  constexpr int kCells = (kWords + 1) / 2;
  const auto mailbox = [&](int node) -> Mailbox& {
    return mailbox_of(lease, request.index, node - 1);
  };
  verifier.ask_for(home);
  if (lease.scouts > 0) mailbox(max(home, 1)).template prefetch<kCells>();
  WarpLanes::store(shared.tag, tag_of(lease, ticket));
  WarpLanes::store(shared.last_scouted, 0);
  for (int node = home;;) {
    verifier.open(node);
    if (home > 0) {
      if (team.rank == 0) mailbox(home).template post<kCells>(shared.tag, nodes[home].opened);
      return;
    }
    if (node == 0 && lease.scouts > 0) {
      const int missing = WarpLanes::first(1, lease.scouts + 1, [&](int n) {
        return !mailbox(n).template collect<kCells>(shared.tag, lease.polls, nodes[n].opened);
      });
      if (leader.holds_in_every_block(missing == kNone)) {
        WarpLanes::store(shared.last_scouted, lease.scouts);
        verifier.leap(lease.scouts);
      }
    }
    bool goes_on;
    do {
      goes_on = verifier.advance();
    } while (goes_on && verifier.node() <= shared.last_scouted);
    if (!goes_on) break;
    verifier.ask_for(node = verifier.node());
  }
  if (home == 0 && team.rank == 0) write_result(args, request, verifier);
}

template <class Traits, class Args>
__global__ void __maxnreg__(Traits::kRegisters)
    verify_kernel(const __grid_constant__ Args args, Packing packing, bool looks_ahead, int teams,
                  const __grid_constant__ MailboxLease lease) {
  constexpr bool kFilters = Traits::kFilters;
  __shared__ SharedStorage<kFilters> shared;
  extern __shared__ Node nodes[];
  const Team team;
  shared.exchange.open(team);
  // A walker comes after its scouts in the grid, as blocks tend to start in that order.
  const uint32_t index = team.index / teams;
  const int role = team.index - index * teams, home = role + 1 < teams ? role + 1 : 0;
  const int warp = warp_id();
  const char* home_row = args.target.at(index, home).data;
  shared.exchange.await_team(team);

  if (warp > 0) {
    const auto serve = [&](auto tile) {
      Reader<decltype(tile), Traits> reader(args, shared, team, warp);
      Inputs<Traits, Args>::await(args, home_row);
      if (moves_rows(args)) {
        const Span span = span_of(args, index);
        home_row = home < span.rows ? home_row + span.first_row * args.target.row_stride : nullptr;
      }
      reader.serve(home_row);
    };
    if (packing == Packing::kBFloat16) return serve(PackedTile<Dtype::kBFloat16, false>());
    if (packing == Packing::kFloat16) return serve(PackedTile<Dtype::kFloat16, false>());
    if (packing == Packing::kRaggedBFloat16) return serve(PackedTile<Dtype::kBFloat16, true>());
    if (packing == Packing::kRaggedFloat16) return serve(PackedTile<Dtype::kFloat16, true>());
    return serve(AnyTile<>());
  }

  const uint64_t ticket = Traits::kDrawsChildren ? 0 : draw_ticket(lease);
  if constexpr (kFilters) shared.histogram.clear();
  const Request own_request = Inputs<Traits, Args>::fetch(args, index, nodes);
  const Request* request = &own_request;
  if (Traits::kOptions || (kFilters && Traits::kTakesQ))
    WarpLanes::store(shared.request, own_request), request = &shared.request;
  Leader<Traits> leader(args, shared, team, looks_ahead);
  if constexpr (Traits::kDrawsChildren) {
    draw_children(args, *request, home, leader, nodes);
  } else {
    verify(args, *request, leader, shared, team, nodes, home, lease, ticket);
  }
  leader.dismiss_readers();
}

}  // namespace specdec::cuda
