// A request's drafts. A chain is a tree in which every node has one child.
#pragma once

#include "rules/portable.h"

namespace specdec {

constexpr int kMaxNodes = 1024;
constexpr int kNone = -1;

// Mirrored by specdec_jit.Status.
enum Status : int {
  kBadTarget = 1,
  kBadDraft = 2,
  kBadToken = 4,
  kBadSetting = 8,
  kBadLayout = 16,
};

// What a node's own rows say. It does not depend on how the walk reached the node, so any number
// of nodes can be opened at once, ahead of the walk.
struct Opened {
  int status;
  int token;  // a draw from p, or kNone if the node has sampled children to try first
  float p_max, p_mass;
  float q_max, q_mass;
  float first_p, first_q;  // the two probabilities of the first child's token
  float first_coin;
};

struct Node {
  static constexpr int kUnused = -1, kOutOfRange = -2;

  int token;
  int parent;
  Opened opened;
};

// `Lanes` is whatever runs the walk: one CPU thread, or a warp whose lanes all hold the same state.
//   first(begin, end, test)  the lowest index that passes, or kNone
//   each(count, action)      the action for every index, in any order
//   store(place, value)      a write that all lanes see afterwards
template <class Lanes>
struct Tree {
  Node* nodes;
  int size;

  // Children follow their parent, so a walk ends whatever `parent` holds.
  template <class Test>
  SPECDEC_INLINE int find_child(int node, int after, Test test) const {
    return after == node && node + 1 < size && test(nodes[node + 1].token) ? node + 1 : kNone;
  }

  SPECDEC_INLINE int first_child(int node) const {
    return find_child(node, node, [](int token) { return token >= 0; });
  }

  SPECDEC_INLINE int child_holding(int node, int token) const {
    return find_child(node, node, [=](int held) { return held == token; });
  }
};

}  // namespace specdec
