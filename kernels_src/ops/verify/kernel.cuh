// Verifies a batch in one launch. Each request has a crew of teams (crew.cuh), each team is a
// cluster of blocks, and each block has a leader and readers (cuda/passes/command.cuh).
//
// The same kernel draws children, with a team for each row and nothing to post. It also describes
// the rows of emitted tokens (ops/logprobs).
#pragma once

#include "cuda/passes/leader.cuh"
#include "cuda/passes/reader.cuh"
#include "cuda/tiles/any_tile.cuh"
#include "ops/draft/children.h"
#include "ops/logprobs/kernel.cuh"
#include "ops/verify/crew.cuh"
#include "ops/verify/inputs.cuh"
#include "ops/verify/variant.h"
#include "ops/verify/verifier.h"

namespace specdec::cuda {

// The variant that is being compiled.
using OwnTraits = Traits<SPECDEC_VARIANT / kPackings>;
using OwnTile = TileFor<Packing(SPECDEC_VARIANT % kPackings)>;

// More warps keep memory busier, so these are about the fewest with which no kernel for chains
// spills. A processor holds four blocks of nine warps at 56 registers, three at up to 72, and two
// at 96.
SPECDEC_ANYWHERE constexpr int registers() {
  if (OwnTraits::kEdits) {
    const bool has_wide_tiles =
        OwnTile::kIsAligned ? !OwnTile::kTwoFit : OwnTraits::kTakesQ || OwnTraits::kTakesMarks;
    const bool has_long_walk = OwnTraits::kTakesLists && OwnTraits::kRule == Rule::kBlock;
    return (has_wide_tiles || has_long_walk) && !OwnTraits::kAnyRule ? 128 : 96;
  }
  if (OwnTraits::kTakesLists) {
    if (!OwnTile::kIsAligned || OwnTraits::kRule == Rule::kBlock) return 96;
    return OwnTraits::kFilters && !OwnTraits::kTakesTrees ? 80 : 72;
  }
  if (OwnTile::kAnyRow) return OwnTraits::kFilters || OwnTraits::kTakesQ ? 96 : 56;
  if (OwnTraits::kFilters) {
    const bool is_widest = !OwnTile::kTwoFit && OwnTraits::kRule == Rule::kBlock;
    return OwnTile::kIsAligned && !is_widest ? 72 : 80;
  }
  return OwnTile::kIsAligned && (OwnTile::kTwoFit || !OwnTraits::kTakesQ) ? 56 : 64;
}

// How much of an opened node the other teams need.
constexpr int kMessageWords =
    OwnTraits::kAnyRule || (OwnTraits::kRule == Rule::kBlock && OwnTraits::kFilters)
        ? OpenedNode::kAllWords
    : OwnTraits::kTakesQ || OwnTraits::kTakesLists ? OpenedNode::kSampledWords
                                                   : OpenedNode::kFixedWords;

using OwnLeader = Leader<OwnTile, OwnTraits>;
using OwnVerifier = Verifier<OwnLeader>;

// How many rows after `node` lies the one that its team is likely to open next, or 0.
SPECDEC_INLINE int likely_step(const OwnVerifier& verifier, int node, int teams) {
  const Tree<WarpLanes>& tree = verifier.tree();
  if (tree.is_chain) return node + teams < verifier.row_count() ? teams : 0;
  const int child = teams == 1 ? tree.first_child(node) : kNone;
  const bool lacks_row = OwnTraits::kTakesMarks && child >= verifier.row_count();
  return child != kNone && !lacks_row && child - node <= UINT8_MAX ? child - node : 0;
}

// The outputs will need the logit of each accepted draft.
SPECDEC_INLINE void prefetch_draft_logits(const Batch& batch, const Request& request,
                                          const Tree<WarpLanes>& tree) {
  if (lane_id() == 0 || !tree.is_used(lane_id())) return;
  const Node& node = tree.nodes[lane_id()];
  const int parent = max(node.parent, 0);
  if (OwnTraits::kTakesMarks && parent >= request.span.rows) return;
  const Row row = batch.target.at(request.index, request.span.first_row + parent);
  prefetch_line(row.data + min(node.token, row.size - 1) * row.step);
}

SPECDEC_INLINE void ask_for(OwnVerifier& verifier, OwnLeader& leader, int node, int teams) {
  leader.expect_rows_ahead(likely_step(verifier, node, teams));
  verifier.ask_for(node);
}

SPECDEC_INLINE bool splits_argmax(const Plan& plan, const Request& request) {
  return OwnTraits::kSplitsArgmax && plan.part_stride && request.scale == 0.f;
}

// The readers are waiting for this, so it is made from a request that is still in registers.
SPECDEC_INLINE void ask_for_first_node(const VerifyArgs& args, const Plan& plan, Request& request,
                                       OwnLeader& leader, Node* nodes, int member) {
  OwnVerifier verifier(args, request, leader, Scratch(nodes, args.nodes));
  if (!verifier.has_row(member)) return leader.discard_preloaded_tiles();
  if (!splits_argmax(plan, request)) return ask_for(verifier, leader, member, plan.teams);
  const int64_t row = request.span.first_row + member;
  leader.start_part(args.target.at(request.index, row).data,
                    args.allowed.at(request.index, row).data);
}

// As `Verifier::open` would have it, a node whose row does not count gets only a stand-in.
SPECDEC_INLINE Reduction open_part(const OwnVerifier& verifier, OwnLeader& leader, int node) {
  if (!verifier.has_row(node)) return {};
  const bool is_finished = verifier.ends_at(node);
  const Reduction part = leader.finish_part();
  return is_finished ? Reduction{0.f, 0.f, OpenedNode::kFinished} : part;
}

// There is one call of `open` and one of `advance`, so that the kernel holds each pass only once.
template <class Args>
SPECDEC_INLINE void verify(const Args& args, const Plan& plan, Request& request, OwnLeader& leader,
                           Node* nodes, int member, uint64_t ticket) {
  __shared__ CrewState state;
  Crew<kMessageWords> crew(plan, state, request.index * args.nodes, member, ticket,
                           splits_argmax(plan, request));
  OwnVerifier verifier(args, request, leader, Scratch(nodes, args.nodes));
  if constexpr (OwnTraits::kTakesLists) leader.draft_list().template forget<WarpLanes>();
  verifier.check_drafts();
  if (args.wants_logprobs) prefetch_draft_logits(args, request, verifier.tree());

  for (Assignment next = crew.first();; ask_for(verifier, leader, next.node, plan.teams)) {
    if (OwnTraits::kSplitsArgmax && next.kind == Assignment::kOpenPart) {
      const Reduction part = open_part(verifier, leader, next.node);
      crew.post_part(next.node, part.token, part.max);
    } else if (!verifier.open(next.node)) {
      continue;
    }
    if (next.kind == Assignment::kOpenWithTeam && Team().rank == 0)
      crew.post(next.node, nodes[next.node].opened);
    if (next.kind != Assignment::kFinish) next = crew.next(verifier);
    leader.work_alone(next.kind == Assignment::kOpenAlone);
    if (next.kind == Assignment::kLeave) return leader.dismiss_readers();
    if (next.kind != Assignment::kFinish) continue;

    // A crew that leaps has gone as far as the walk does.
    bool goes_on;
    do {
      goes_on = verifier.advance() && (plan.teams == 1 || !verifier.can_leap());
    } while (goes_on && !verifier.can_leap() && verifier.node() <= crew.last_of_window());
    if (!goes_on) break;
    next.node = verifier.node();
  }
  leader.dismiss_readers();
  if (Team().rank == 0) write_result(args, request, verifier);
}

template <class Args>
SPECDEC_INLINE void run_block(const Args& args, const Plan& plan) {
  using Shared = SharedStorage<OwnTraits::kFilters>;
  static_assert(sizeof(Shared) + sizeof(Request) + sizeof(CrewState) +
                    Scratch::bytes(kMaxNodes, Rule::kBlock) <=
                kSharedBytes);
  __shared__ Shared shared;
  __shared__ Request request;
  extern __shared__ __align__(16) Node nodes[];
  const Team team;
  shared.exchange.open(team);
  const uint32_t index = team.index / plan.teams;
  const int member = team.index - index * plan.teams;
  shared.exchange.await_team(team);

  if (warp_id() > 0) {
    Reader<OwnTile, OwnTraits> reader(args, shared, plan.staging(nodes));
    return reader.serve(Inputs<OwnTraits, Args>::first_rows(args, index, member),
                        args.edit_tables.history);
  }

  const uint64_t ticket = draw_ticket(plan.lease);
  shared.clear();
  Request fetched = Inputs<OwnTraits, Args>::fetch(args, index, nodes);
  fetched.span.rows = uniform(fetched.span.rows);
  OwnLeader leader(args, shared);
  if constexpr (OwnTraits::kDrawsChildren) {
    WarpLanes::store(request, fetched);
    draw_children(args, request, member, leader, nodes);
    leader.dismiss_readers();
  } else {
    ask_for_first_node(args, plan, fetched, leader, nodes, member);
    WarpLanes::store(request, fetched);
    verify(args, plan, request, leader, nodes, member, ticket);
  }
}

template <class Args>
SPECDEC_INLINE void run_variant(const Args& args, const Plan& plan) {
  if constexpr (OwnTraits::kDescribes) {
    describe_row<OwnTile, OwnTraits>(args, plan);
  } else {
    run_block(args, plan);
  }
}

}  // namespace specdec::cuda

// Defines the kernel for a layout of the arguments. launch.h loads it by this name.
#define SPECDEC_VERIFY_KERNEL(Args)                                                          \
  extern "C" __global__ void __maxnreg__(specdec::cuda::registers()) specdec_verify(         \
      const __grid_constant__ Args args, const __grid_constant__ specdec::cuda::Plan plan) { \
    specdec::cuda::run_variant(args, plan);                                                  \
  }
