// How the teams of one request, its crew, share the walk.
//
// The crew opens a window of nodes at a time, one to each team: the node where the walk stands, and
// the first of its descendants. The teams post what they find, and each follows the walk through
// the window. If it leads out, they open the next window. If it ends inside, the team that opened
// the last node finishes the request, and the others leave. So the host sets how many rows are in
// flight, and no row is begun once its request is known to have ended.
//
// Under a rule that cannot leap (see rules/walk.h), the first team collects the whole first window,
// and then walks by itself. A crew of one team does so under any rule.
//
// A greedy request whose window is its whole chain takes a shorter way, which splits each argmax.
// Every block posts the best token of its part of a row, without waiting for its team, and leaves.
// The crew's first block joins the parts, and finishes the request. It opens a node alone if the
// row needs mending.
//
// CUDA does not promise that the teams run at the same time. So a block polls only for so long, and
// then opens the missing node alone, which gives the same bits.
#pragma once

#include "ops/verify/mailbox.cuh"

namespace specdec::cuda {

// A leader keeps this in shared memory, as it has no registers to spare.
struct CrewState {
  uint64_t tag;        // of this run's messages
  uint32_t first_box;  // numbers the request's root within the batch
  int member;          // numbers this team within its crew
  int polls_left;
  int window_size;
  int window[kMaxCrew];  // in rising order
  OpenedNode part;       // what this block posts of a split argmax
};

// What a leader is to do next.
struct Assignment {
  enum Kind { kOpenWithTeam, kOpenPart, kOpenAlone, kFinish, kLeave };

  Kind kind;
  int node;
};

template <int kWords>
class Crew {
 public:
  SPECDEC_INLINE Crew(const Plan& plan, CrewState& state, uint32_t first_box, int member,
                      uint64_t ticket, bool is_split)
      : plan_(plan), state_(state), is_split_(is_split) {
    const int lane = lane_here();
    state_.window[lane] = lane;
    if (lane_id() == 0) {
      state_.tag = tag_of(plan_.lease, ticket);
      state_.polls_left = plan_.lease.polls, state_.window_size = plan_.teams;
      state_.first_box = first_box, state_.member = member;
    }
    __syncwarp();
    if (plan_.teams > 1) mailbox(state_.member, is_split_ ? Team().rank : 0).prefetch();
  }

  SPECDEC_INLINE Assignment first() const {
    if (is_split_) return {Assignment::kOpenPart, state_.member};
    return {plan_.teams > 1 ? Assignment::kOpenWithTeam : Assignment::kFinish, state_.member};
  }

  SPECDEC_INLINE int last_of_window() const { return state_.window[state_.window_size - 1]; }

  SPECDEC_INLINE void post(int node, const OpenedNode& opened) const {
    mailbox(node).post(state_.tag, opened);
  }

  SPECDEC_INLINE void post_part(int node, int token, float max) const {
    WarpLanes::store(state_.part, {0, {}, token, max});
    mailbox(node, Team().rank).post(state_.tag, state_.part);
  }

  // Once the last assignment has been carried out.
  template <class Verifier>
  SPECDEC_INLINE Assignment next(Verifier& verifier) {
    const auto& tree = verifier.tree();
    if ((is_split_ || !verifier.can_leap()) && state_.member > 0) return {Assignment::kLeave};
    const int last = last_of_window();
    // With no pass to come, only the block that may write the outputs has to stay.
    if (Team().rank > 0 && verifier.needs_only_open_nodes() && last + 1 >= tree.size)
      return {Assignment::kLeave};
    const int lane = lane_here();
    const int watched = lane < state_.window_size ? state_.window[lane] : kNone;
    for (int polls = state_.polls_left;;) {
      const int missing = verifier.can_leap() ? leap(verifier) : first_missing(tree, last);
      if (missing == kNone) {
        const bool finishes = is_split_ || verifier.node() == own_node();
        return {finishes ? Assignment::kFinish : Assignment::kLeave};
      }
      if (missing > last) return move_window(tree, missing);
      if (polls == 0) {
        WarpLanes::store(state_.polls_left, 1);  // the others are late, so it waits no more
        return {Assignment::kOpenAlone, missing};
      }
      polls = is_split_ ? await_parts(tree, missing, polls) : await_news(tree, watched, polls);
    }
  }

 private:
  SPECDEC_INLINE int own_node() const { return state_.window[state_.member]; }

  SPECDEC_INLINE Mailbox<kWords>& mailbox(int node, int rank = 0) const {
    return Mailbox<kWords>::of(plan_.lease, state_.first_box + node + rank * plan_.part_stride);
  }

  // Until some lane has received the node that it watches. Returns the polls that are left.
  SPECDEC_INLINE int await_news(const Tree<WarpLanes>& tree, int watched, int polls) const {
    const bool waits = watched != kNone && !tree.nodes[watched].opened.is_open();
    const uint64_t tag = state_.tag;
    __syncwarp();
    for (;;) {
      const bool has_news = waits && mailbox(watched).poll(tag, tree.nodes[watched].opened);
      __syncwarp();
      if (__any_sync(kAllLanes, has_news) | (--polls == 0)) return polls;
    }
  }

  // Opens the nodes from `first` on, as far as there is a lane for each of their parts. Returns the
  // polls that are left, or 0 if the parts have not opened that first node.
  SPECDEC_INLINE int await_parts(const Tree<WarpLanes>& tree, int first, int polls) const {
    const int blocks = Team().size, lane = lane_here();
    const int node = first + (lane >> __popc(blocks - 1)), rank = lane & blocks - 1;
    const uint64_t tag = state_.tag;
    OpenedNode part{0, {}, 0, NAN};
    for (bool waits = node < plan_.teams;;) {
      waits = waits && !mailbox(node, rank).poll(tag, part);
      __syncwarp();
      if (!__any_sync(kAllLanes, waits) | (--polls == 0)) break;
    }
#pragma unroll 1
    for (int distance = 1; distance < blocks; distance *= 2) {
      const float max = __shfl_xor_sync(kAllLanes, part.p_max, distance);
      const int token = __shfl_xor_sync(kAllLanes, part.token, distance);
      const bool is_better = (max > part.p_max) | ((max == part.p_max) & (token < part.token));
      part.token = is_better ? token : part.token, part.p_max = max_or_nan(part.p_max, max);
    }
    const bool opens = is_finite(part.p_max) & (rank == 0);
    if (opens) tree.nodes[node].opened.status = 0, tree.nodes[node].opened.token = part.token;
    __syncwarp();
    return __ballot_sync(kAllLanes, opens) & 1 ? polls : 0;
  }

  // Returns the node that the walk has to wait for, or kNone if it has come to its last.
  template <class Verifier>
  SPECDEC_INLINE static int leap(Verifier& verifier) {
    verifier.leap();
    return verifier.tree().nodes[verifier.node()].opened.is_open() ? kNone : verifier.node();
  }

  SPECDEC_INLINE static int first_missing(const Tree<WarpLanes>& tree, int last) {
    return WarpLanes::first(
        0, last + 1, [&](int n) { return tree.is_used(n) && !tree.nodes[n].opened.is_open(); });
  }

  SPECDEC_INLINE Assignment move_window(const Tree<WarpLanes>& tree, int top) {
    int size = 0;
    __syncwarp();
#pragma unroll 1
    for (int first = top; first < tree.size && size < plan_.teams; first += kLanes) {
      const int node = first + lane_here();
      const bool belongs = tree.is_used(node) && tree.is_under(node, top);
      const uint32_t lanes = __ballot_sync(kAllLanes, belongs);
      const int place = size + __popc(lanes & (1u << lane_here()) - 1);
      if (belongs && place < plan_.teams) state_.window[place] = node;
      size += __popc(lanes);
    }
    WarpLanes::store(state_.window_size, min(size, plan_.teams));
    if (state_.member >= size) return {Assignment::kLeave};  // later windows are no larger
    mailbox(own_node()).prefetch();
    return {Assignment::kOpenWithTeam, own_node()};
  }

  const Plan& plan_;
  CrewState& state_;
  const bool is_split_;
};

}  // namespace specdec::cuda
