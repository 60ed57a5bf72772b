// The acceptance rules. This file decides; it reads no memory but the tree.
//
// `Distributions` gives the walk its probabilities and its random numbers:
//   Real                             the arithmetic type
//   chance(node, child)              {p, q} of the child's token under the node's rows
//   residual(node, w, tau, without)  the total of max(w p - tau q, 0) over all tokens but those of
//                                    some children, and a ticket for a draw from it (kNone if it is
//                                    empty)
//   redeem(node, w, tau, ticket)     the token of that draw, or kNone if there is none after all
//   attend(node)                     comes before these, except for a sampled first child's chance
//   knows(node, child)               whether q has a place for the child's token
//   q_without(node, without)         the total of q over all tokens but those of some children
//   accepts(node, child, bound)      whether the child's own uniform coin is under the bound
//   stops(node, bound)               whether the node's own uniform coin is
//   typical_bound(node)              the probability that typical acceptance asks of a child
//   rank(node)                       what breaks ties between the longest matches
// The tests enumerate this same code with exact distributions.
#pragma once

#include "rules/tree.h"

namespace specdec {

// Whether a rule looks for the longest of several paths.
SPECDEC_ANYWHERE bool explores(Rule rule) {
  return rule == Rule::kTypical || rule == Rule::kLongest;
}

template <class Real>
struct Chance {
  Real p, q;
};

template <class Real>
struct Residual {
  Real mass;
  int token;
};

// The answers for a q that is a whole row, where a residual's ticket is its token.
struct DenseAnswers {
  template <class Real>
  SPECDEC_INLINE static int redeem(int, Real, Real, int ticket) {
    return ticket;
  }
  SPECDEC_INLINE static void attend(int) {}
  SPECDEC_INLINE static bool knows(int, int) { return true; }
};

// The state of a node with sampled children. After any number of them have failed, what is left
// of the target is max(weight p - tau q, 0), so no vector is ever stored.
template <class Real>
struct Visit {
  Real weight;          // the probability that the path here is still to be granted
  Real tau;             // grows with each failed child
  Real mass;            // of what is left; only an upper bound while `summed` is false
  Residual<Real> rest;  // the same, without the tokens of fixed children
  int tried;            // the last child, or the node itself
  bool summed;          // `rest` is up to date
  bool closed;          // no more children are to be tried
  bool at_fixed;        // the children from here on are fixed
  Real q_drawn_from;    // without replacement, 1 less the q of the children so far
};

// What is kept of a visit while the walk is below one of its children. The deepest tree's have to
// fit in a small GPU's shared memory, so this holds nothing that can be worked out again.
template <class Real>
class PausedVisit {
 public:
  PausedVisit() = default;

  SPECDEC_INLINE explicit PausedVisit(const Visit<Real>& v)
      : weight_(v.weight),
        tau_(v.tau),
        mass_(v.mass),
        rest_or_q_(v.at_fixed ? v.rest.mass : v.q_drawn_from),
        rest_token_(v.at_fixed ? v.rest.token : kNotAtFixed) {}

  // A fixed child leaves `rest` up to date, and a sampled one does not.
  SPECDEC_INLINE Visit<Real> after(int child) const {
    const bool at_fixed = rest_token_ != kNotAtFixed;
    return {weight_, tau_,     mass_,     {rest_or_q_, rest_token_}, child, at_fixed,
            false,   at_fixed, rest_or_q_};
  }

 private:
  static constexpr int kNotAtFixed = -2;

  Real weight_, tau_, mass_, rest_or_q_;
  int rest_token_;
};

template <class Lanes, class Distributions>
class Walk {
 public:
  using Real = typename Distributions::Real;

  int node = 0;       // where the walk stands
  int depth = 0;      // the drafts accepted on the way there
  int token = kNone;  // once it has ended, the token that follows them
  int status = 0;

  // `stack` has room for a visit at each depth. The token rule needs none.
  SPECDEC_INLINE Walk(Tree<Lanes> tree, Drafting drafting, Rule rule, PausedVisit<Real>* stack)
      : tree_(tree), drafting_(drafting), rule_(rule), stack_(stack) {
    mark(0, 0);
  }

  SPECDEC_INLINE int node_at(int level) const {
    return tree_.is_chain ? level : tree_.nodes[level].on_path;
  }

  // Whether each node alone decides where the walk goes from it, as under the match rule, and under
  // the token rule on a chain.
  SPECDEC_INLINE bool can_leap() const {
    if (drafting_ == Drafting::kFixed) return !explores(rule_);
    return tree_.is_chain && rule_ == Rule::kToken;
  }

  // Whether the walk will ask for no residual, as under the match rule.
  SPECDEC_INLINE bool needs_only_open_nodes() const {
    return drafting_ == Drafting::kFixed && !explores(rule_);
  }

  // If `can_leap`, passes the open nodes at which a draft stands, without reading any row. It stops
  // at a node that is not open, or else at the one where `advance` will end.
  SPECDEC_INLINE void leap() {
    if (tree_.is_chain) {
      const int last = greater(tree_.size - 1, 0);
      const int stop = Lanes::first(node, last, [&](int n) {
        const OpenedNode& o = tree_.nodes[n].opened;
        const int draft = tree_.nodes[n + 1].token;
        const bool stands =
            drafting_ == Drafting::kFixed ? o.token == draft : o.token == kNone && o.passes();
        return (o.status != 0) | (draft < 0) | !stands;
      });
      node = depth = stop == kNone ? last : stop;
      return;
    }
    while (tree_.nodes[node].opened.is_open()) {
      const int child = matched_child();
      if (child == kNone) return;
      descend(child, 1);
    }
  }

  // With the current node opened, goes on until it stands at a new node (true) or ends (false).
  // Returning instead of opening nodes itself leaves the kernel one copy of the row passes.
  SPECDEC_INLINE bool advance(Distributions& dists) {
    const OpenedNode& opened = tree_.nodes[node].opened;
    if (needs_only_open_nodes()) {
      if (const int child = matched_child(); child != kNone) return descend(child, 1);
      status = opened.status;
      return end(opened.token);
    }
    status |= opened.status;
    return drafting_ == Drafting::kFixed ? explore(dists, opened) : search(dists, opened);
  }

 private:
  // Below this much of q, siblings count as fixed: that is exact for any draft, and bounds tau.
  static constexpr Real kExhausted = 1e-20;

  // The match rule: the target draws for itself, and a draft stands if it guessed that token.
  SPECDEC_INLINE int matched_child() const {
    const OpenedNode& opened = tree_.nodes[node].opened;
    return opened.status ? kNone : tree_.child_holding(node, opened.token);
  }

  // Recursive rejection sampling: tries the node's children in order, each against what the earlier
  // ones have left of the target. Under the block rule it is a depth-first search, which returns to
  // a parent when a whole subtree has failed.
  SPECDEC_INLINE bool search(Distributions& dists, const OpenedNode& opened) {
    for (Visit<Real> v = first_visit(opened);;) {
      const int child = v.closed ? kNone : tree_.next_child(node, v.tried);
      const bool all_failed = child == kNone;
      const Real slack = 1 - v.weight;  // the chance that the path to this node is not granted

      // The node's coin is tried against an upper bound on the mass before it is tried against the
      // mass itself. That spares most failing nodes their pass.
      if (all_failed && v.summed) v.mass = v.rest.mass;
      if (all_failed && slack > 0 && !dists.stops(node, v.mass / (v.mass + slack))) {
        v = ascend();
        continue;
      }
      const bool is_plain_first =
          tree_.is_chain || (v.tried == node && drafting_ != Drafting::kMixed);
      if (all_failed || !is_plain_first) dists.attend(node);
      const Real q_left = all_failed ? 0 : classify(dists, v, child);
      if (!v.summed && (all_failed || v.at_fixed || v.tau > 0)) {
        sum(dists, v, child);
        if (all_failed && slack > 0) continue;
      }
      if (all_failed && v.rest.token != kNone) {
        const int drawn = dists.redeem(node, v.weight, v.tau, v.rest.token);
        if (drawn != kNone) return end(drawn);
      }
      if (all_failed || !(v.mass + slack > 0)) {
        if (v.closed && v.tau == 0) return end(0);
        v = visit_without_children();
      } else if (try_child(dists, v, child, q_left)) {
        return true;
      }
    }
  }

  SPECDEC_INLINE Visit<Real> first_visit(const OpenedNode& opened) const {
    const Real w = rule_ == Rule::kBlock ? weight_ : 1;
    const bool drawn = opened.token != kNone;
    return {w, 0, w, {w, opened.token}, node, drawn, drawn || opened.status != 0, false, 1};
  }

  // Only rounding can leave an empty residual where the walk must stop. This visit draws from p.
  SPECDEC_INLINE Visit<Real> visit_without_children() const {
    return {1, 0, 1, {}, node, false, true, false};
  }

  // Notes whether the child is the first fixed one, and returns how much of q it was drawn from.
  SPECDEC_INLINE Real classify(Distributions& dists, Visit<Real>& v, int child) const {
    if (v.at_fixed) return 0;
    const Real q_left = q_left_for(dists, v, child);
    if (!(q_left > kExhausted)) v.at_fixed = true, v.summed = false;
    return q_left;
  }

  // Returns whether the walk has gone down to the child.
  SPECDEC_INLINE bool try_child(Distributions& dists, Visit<Real>& v, int child, Real q_left) {
    const Real chance =
        v.at_fixed ? take_fixed(dists, v, child) : take_sampled(dists, v, child, q_left);
    v.tried = child;
    if (!(chance > 0)) return false;
    if (rule_ == Rule::kBlock && tree_.first_child(child) != kNone) {
      Lanes::store(stack_[depth], PausedVisit<Real>(v));
      return descend(child, lesser<Real>(chance, 1));
    }
    return dists.accepts(node, child, chance) && descend(child, 1);
  }

  // The siblings whose tokens a sampled child cannot have been drawn as.
  SPECDEC_INLINE Siblings barred_for(int child) const {
    if (drafting_ == Drafting::kMixed) return tree_.siblings(node, child + 1, tree_.size);
    return drafting_ == Drafting::kWithoutReplacement ? tree_.siblings(node, node + 1, child)
                                                      : Siblings{};
  }

  // How much of q the child was drawn from, or 0 if it is fixed.
  SPECDEC_INLINE Real q_left_for(Distributions& dists, const Visit<Real>& v, int child) const {
    const bool mixed = drafting_ == Drafting::kMixed;
    // The sampled child is drawn from all tokens but its siblings', so each of those has to be
    // tried. If one was given no row, all the children are verified as fixed drafts instead.
    if (mixed && (v.tried != node || tree_.has_child_without_row(node))) return 0;
    const Siblings barred = barred_for(child);
    if (barred.is_empty()) return 1;
    Real left = v.q_drawn_from;
    if (mixed) {
      barred.each([&](int other, int) {
        const Siblings earlier{barred.nodes, node, barred.begin, other};
        if (!tree_.repeats(other, earlier)) left -= dists.chance(node, other).q;
      });
    }
    // A small difference has lost too many digits.
    return left > Real(0.25) ? left : dists.q_without(node, barred);
  }

  SPECDEC_INLINE void sum(Distributions& dists, Visit<Real>& v, int child) const {
    const int first_fixed = v.at_fixed ? child : kNone;
    const Siblings fixed =
        first_fixed == kNone ? Siblings{} : tree_.siblings(node, child, tree_.size);
    v.rest = dists.residual(node, v.weight, v.tau, fixed);
    if (v.rest.token == kNone) v.rest.mass = 0;
    v.mass = v.rest.mass;
    v.summed = true;
    for (int c = first_fixed; c != kNone; c = tree_.next_child(node, c)) {
      v.mass += left_of_fixed(dists, v, c);
    }
  }

  // Both of these return the child's chance, and leave the visit as it is once the child has
  // failed.

  SPECDEC_INLINE Real take_sampled(Distributions& dists, Visit<Real>& v, int child, Real q_left) {
    const Chance<Real> c = dists.chance(node, child);
    const bool repeats = tree_.repeats(child, barred_for(child));
    if (drafting_ == Drafting::kWithoutReplacement && !repeats) v.q_drawn_from -= c.q;
    if (!(c.q > 0) || repeats) {
      status |= kBadDraft;  // it cannot have been drawn as declared, so it is ignored
      return 0;
    }
    const Real step = (v.mass + (1 - v.weight)) / q_left;
    const Real chance = (v.weight * c.p - v.tau * c.q) / (step * c.q);
    v.tau += step;
    v.summed = false;
    return chance;
  }

  SPECDEC_INLINE Real take_fixed(Distributions& dists, Visit<Real>& v, int child) {
    if (!dists.knows(node, child)) status |= kBadDraft;
    const Real own = left_of_fixed(dists, v, child), chance = own / (v.mass + (1 - v.weight));
    v.mass = greater(v.mass - own, v.rest.mass);
    return chance;
  }

  SPECDEC_INLINE Real left_of_fixed(Distributions& dists, const Visit<Real>& v, int child) const {
    // In a mixed node the sampled child shields no fixed sibling, and they take no part in tau.
    const bool apart = drafting_ == Drafting::kMixed && v.tau > 0;
    const int from = apart ? tree_.first_child(node) + 1 : node + 1;
    if (tree_.repeats(child, tree_.siblings(node, from, child))) return 0;
    const Chance<Real> c = dists.chance(node, child);
    return greater<Real>(v.weight * c.p - (apart ? 0 : v.tau * c.q), 0);
  }

  // Finds the longest path of acceptable tokens. Under Medusa's typical acceptance the likelier of
  // two such paths wins: a visit's weight is the path's probability, and its mass is the bound for
  // its children.
  SPECDEC_INLINE bool explore(Distributions& dists, const OpenedNode& opened) {
    const bool typical = rule_ == Rule::kTypical;
    const Real merit = typical ? weight_ : -dists.rank(node);
    if (depth > best_.depth || (depth == best_.depth && merit > best_.merit))
      best_ = {node, depth, merit};
    const bool closed = opened.status || opened.token < 0 || tree_.first_child(node) == kNone;
    Visit<Real> v{weight_, 0,     typical && !closed ? dists.typical_bound(node) : 0, {}, node,
                  false,   closed};
    for (;;) {
      v.tried = v.closed ? kNone : tree_.next_child(node, v.tried);
      if (v.tried != kNone) {
        const Real p = typical ? dists.chance(node, v.tried).p
                               : tree_.nodes[v.tried].token == tree_.nodes[node].opened.token;
        if (!(p > v.mass)) continue;
        Lanes::store(stack_[depth], PausedVisit<Real>(v));
        return descend(v.tried, v.weight * p);
      }
      if (depth == 0) break;
      v = ascend();
    }
    node = best_.node, depth = best_.depth;
    for (int d = depth, n = node; d > 0; --d, n = tree_.nodes[n].parent) mark(d, n);
    status |= tree_.nodes[node].opened.status;
    return end(tree_.nodes[node].opened.token);
  }

  SPECDEC_INLINE void mark(int level, int reached) {
    if (!tree_.is_chain) Lanes::store(tree_.nodes[level].on_path, int16_t(reached));
  }

  SPECDEC_INLINE bool descend(int child, Real weight) {
    node = child;
    weight_ = weight;
    depth = tree_.is_chain ? child : depth + 1;
    mark(depth, child);
    return true;
  }

  SPECDEC_INLINE Visit<Real> ascend() {
    status &= ~kBadTarget;  // a broken row matters only if the walk ends on it
    const int child = node;
    node = node_at(--depth);
    return stack_[depth].after(child);
  }

  SPECDEC_INLINE bool end(int last) {
    token = last;
    return false;
  }

  const Tree<Lanes> tree_;
  const Drafting drafting_;
  const Rule rule_;
  PausedVisit<Real>* const stack_;
  Real weight_ = 1;

  struct {
    int node, depth;
    Real merit;
  } best_{0, -1, 0};
};

}  // namespace specdec
