// The acceptance rules. This file decides; it reads no memory but the tree.
//
// `Laws` gives the walk its probabilities and its luck:
//   Real                         the arithmetic type
//   chance(node, child)          {p, q} of the child's token under the node's rows
//   residual(node, tau)          a draw from max(p - tau q, 0), or kNone if that is empty
//   accepts(node, child, bound)  whether the child's own uniform coin is under the bound
// The tests enumerate this same code with exact laws.
#pragma once

#include "rules/tree.h"

namespace specdec {

template <class Real>
struct Chance {
  Real p, q;
};

template <class Lanes, class Laws>
class Walk {
 public:
  using Real = typename Laws::Real;

  int node = 0;       // where the walk stands
  int depth = 0;      // the drafts accepted on the way there
  int token = kNone;  // once it has ended, the token that follows them
  int status = 0;

  // `path` receives the node at each depth. `sampled` says that the drafts were drawn from q.
  SPECDEC_INLINE Walk(Tree<Lanes> tree, int* path, bool sampled)
      : tree_(tree), path_(path), sampled_(sampled) {
    Lanes::store(path_[0], 0);
  }

  // With the current node opened, goes on until it stands at a new node (true) or ends (false).
  // Returning instead of opening nodes itself leaves the kernel one copy of the row passes.
  SPECDEC_INLINE bool advance(Laws& laws) {
    const Opened& opened = tree_.nodes[node].opened;
    status |= opened.status;
    if (opened.status & kBadTarget) return end(0);
    if (sampled_ && opened.token == kNone) return try_sampled(laws, !(opened.status & kBadDraft));

    // The match rule: the target draws for itself, and a draft stands if it guessed that token.
    const int child = sampled_ ? kNone : tree_.child_holding(node, opened.token);
    return child == kNone ? end(opened.token) : descend(child);
  }

 private:
  // The token rule: accept with probability min(1, p / q), else draw from what q left of p.
  SPECDEC_INLINE bool try_sampled(Laws& laws, bool has_q) {
    Real tau = 0;
    if (has_q) {
      const int child = tree_.first_child(node);
      const Chance<Real> chance = laws.chance(node, child);
      if (!(chance.q > 0)) {
        status |= kBadDraft;  // it cannot have been drawn from q, so it is ignored
      } else if (laws.accepts(node, child, chance.p / chance.q)) {
        return descend(child);
      } else {
        tau = 1;
      }
    }
    // Only rounding can empty the residual after a rejection. Then p itself is drawn from.
    for (;; tau = 0) {
      const int drawn = laws.residual(node, tau);
      if (drawn != kNone || tau == 0) return end(greater(drawn, 0));
    }
  }

  SPECDEC_INLINE bool descend(int child) {
    node = child;
    Lanes::store(path_[++depth], child);
    return true;
  }

  SPECDEC_INLINE bool end(int last) {
    token = last;
    return false;
  }

  Tree<Lanes> tree_;
  int* path_;
  bool sampled_;
};

}  // namespace specdec
