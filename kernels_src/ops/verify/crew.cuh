// How the teams of one request, its crew, share the walk.
//
// The crew opens a window of nodes at a time, one to each team: the node where the walk stands, and
// the first of its descendants. The teams post what they find, and each follows the walk through
// the window. If it leads out, they open the next window. If it ends inside, the team that opened
// the last node finishes the request, and the others leave. So the host sets how many rows are in
// flight, and no row is begun once its request is known to have ended.
//
// Under a rule that cannot leap (see rules/walk.h), the first team collects the whole first window,
// and then walks by itself.
//
// CUDA does not promise that the teams run at the same time. So a block polls only for so long, and
// then opens the missing node alone, which gives the same bits.
#pragma once

#include "ops/verify/mailbox.cuh"

namespace specdec::cuda {

// A leader keeps this in shared memory, as it has no registers to spare.
struct CrewState {
  uint64_t tag;  // of this run's messages
  int polls_left;
  int window_size;
  int window[kMaxCrew];  // in rising order
};

// What a leader is to do next.
struct Assignment {
  enum Kind { kOpenWithTeam, kOpenAlone, kFinish, kLeave };

  Kind kind;
  int node;
};

template <int kWords>
class Crew {
 public:
  // `first_box` numbers the request's root within the batch, and `member` this team within its
  // crew.
  SPECDEC_INLINE Crew(const Plan& plan, CrewState& state, uint32_t first_box, int member)
      : plan_(plan), state_(state), first_box_(first_box), member_(member) {}

  SPECDEC_INLINE void assemble(uint64_t ticket) {
    if (plan_.teams > 1) mailbox(member_).prefetch();
    state_.window[lane_id()] = lane_id();
    if (lane_id() == 0) {
      state_.tag = tag_of(plan_.lease, ticket);
      state_.polls_left = plan_.lease.polls, state_.window_size = plan_.teams;
    }
    __syncwarp();
  }

  SPECDEC_INLINE int last_of_window() const { return state_.window[state_.window_size - 1]; }

  SPECDEC_INLINE void post(int node, const OpenedNode& opened) const {
    if (plan_.teams > 1) mailbox(node).post(state_.tag, opened);
  }

  // Once the last assignment has been carried out.
  template <class Verifier>
  SPECDEC_INLINE Assignment next(Verifier& verifier) {
    const auto& tree = verifier.tree();
    if (!verifier.can_leap() && member_ > 0) return {Assignment::kLeave};
    const int last = last_of_window();
    const int watched = lane_id() < state_.window_size ? state_.window[lane_id()] : kNone;
    for (int polls = state_.polls_left;; --polls) {
      const int missing = verifier.can_leap() ? leap(verifier) : first_missing(tree, last);
      if (missing == kNone) {
        return {verifier.node() == state_.window[member_] ? Assignment::kFinish
                                                          : Assignment::kLeave};
      }
      if (missing > last) return move_window(tree, missing);
      if (polls == 0) {
        WarpLanes::store(state_.polls_left, 1);  // the others are late, so it waits no more
        return {Assignment::kOpenAlone, missing};
      }
      __syncwarp();
      if (watched != kNone && !tree.nodes[watched].opened.is_open())
        mailbox(watched).poll(state_.tag, tree.nodes[watched].opened);
      __syncwarp();
    }
  }

 private:
  SPECDEC_INLINE Mailbox<kWords>& mailbox(int node) const {
    return Mailbox<kWords>::of(plan_.lease, first_box_ + node);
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
      const int node = first + lane_id();
      const bool belongs =
          tree.is_used(node) && (plan_.teams > 1 ? tree.is_under(node, top) : node == top);
      const uint32_t lanes = __ballot_sync(kAllLanes, belongs);
      const int place = size + __popc(lanes & (1u << lane_id()) - 1);
      if (belongs && place < plan_.teams) state_.window[place] = node;
      size += __popc(lanes);
    }
    WarpLanes::store(state_.window_size, min(size, plan_.teams));
    if (member_ >= size) return {Assignment::kLeave};  // later windows are no larger
    if (plan_.teams > 1) mailbox(state_.window[member_]).prefetch();
    return {Assignment::kOpenWithTeam, state_.window[member_]};
  }

  const Plan& plan_;
  CrewState& state_;
  const uint32_t first_box_;
  const int member_;
};

}  // namespace specdec::cuda
