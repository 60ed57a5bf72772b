// A request's drafts. A chain is a tree in which every node has one child.
#pragma once

#include "abi/constants.h"
#include "rules/mending.h"

namespace specdec {

constexpr int kNone = -1;

// Where the filters cut a row whose tokens are ordered by falling logit, and then by rising id.
struct Cutoff {
  static constexpr int kAllTies = INT32_MAX;

  float logit;   // higher logits stay
  int last_tie;  // and so do the tokens with this very logit, up to this id

  SPECDEC_INLINE static Cutoff at(float logit) { return {logit, kAllTies}; }

  SPECDEC_INLINE bool keeps(int token, float own) const {
    return (own > logit) | ((own == logit) & (token <= last_tie));
  }

  // Of a stripe whose largest logit is `max`.
  SPECDEC_INLINE bool may_keep_some(int stripe, float max) const {
    return keeps(stripe * kTileSize, max);
  }

  // Keeps the tokens that either does.
  SPECDEC_INLINE Cutoff or_else(Cutoff other) const {
    return keeps(other.last_tie, other.logit) ? *this : other;
  }

  // Keeps only the tokens that both do.
  SPECDEC_INLINE Cutoff and_also(Cutoff other) const {
    return keeps(other.last_tie, other.logit) ? other : *this;
  }

  SPECDEC_INLINE float apply(int token, float own) const {
    return keeps(token, own) ? own : -INFINITY;
  }
};

// What a node's own rows say. It does not depend on how the walk reached the node, so any number
// of nodes can be opened at once, ahead of the walk.
struct OpenedNode {
  // Stand-ins for the token: the request ends at this node, or the node has not been opened yet.
  static constexpr int kFinished = -3, kClosed = -4;

  int16_t status;
  Mending mending;  // of its row of the target
  int token;        // a draw from p, or kNone if the node has sampled children to try first
  float p_max, p_mass;
  union {
    float q_max;
    int unlisted;  // with a sparse q: a draw from the tokens of p that it lacks, before any filter
  };
  float q_mass;
  float first_p, first_q;  // the two probabilities of the first child's token
  float first_coin;
  float kept_mass;  // of the tokens that `cut` keeps
  Cutoff cut;

  SPECDEC_INLINE bool is_open() const { return token != kClosed; }

  // Whether the token rule accepts the first child. The walk's own test has the same bits.
  SPECDEC_INLINE bool passes() const { return (first_q > 0.f) & (first_coin < first_p / first_q); }

  // The same, by a margin that outweighs rounding.
  SPECDEC_INLINE bool plainly_passes() const {
    return (first_q > 0.f) & (first_coin * first_q < 0.999f * first_p);
  }

  // How many of those fields `Walk::leap` and the outputs need, with fixed drafts and with sampled
  // ones.
  static constexpr int kFixedWords = 4, kSampledWords = 9, kAllWords = 12;
};

static_assert(sizeof(OpenedNode) == 4 * OpenedNode::kAllWords);

struct Node {
  static constexpr int kUnused = -1, kOutOfRange = -2;

  int token;
  int16_t parent;
  int16_t
      on_path;  // in entry d of a tree's nodes: the node through which the walk passes at depth d
  OpenedNode opened;
};

static_assert(sizeof(Node) == kNodeBytes);

// The children of `parent` whose numbers lie in [begin, end).
struct Siblings {
  const Node* nodes;
  int parent, begin, end;

  SPECDEC_INLINE bool is_empty() const { return begin >= end; }

  // Negative for a node that is not one of them.
  SPECDEC_INLINE int token_of(int n) const {
    return n < end && nodes[n].parent == parent ? nodes[n].token : kNone;
  }

  template <class Action>
  SPECDEC_INLINE void each(Action action) const {
    SPECDEC_NO_UNROLL
    for (int n = begin; n < end; ++n) {
      if (const int token = token_of(n); token >= 0) action(n, token);
    }
  }

  SPECDEC_INLINE bool hold(int token) const {
    bool found = false;
    each([&](int, int own) { found |= own == token; });
    return found;
  }
};

// `Lanes` is whatever runs the walk: one CPU thread, or a warp whose lanes all hold the same state.
//   first(begin, end, test)  the lowest index that passes, or kNone
//   any(own), most(own), total(own)
//                            of what each lane holds: whether some is true, the largest, and the
//                            sum
//   each(count, action)      the action for every index, in any order
//   each_in_order(count, key, action)
//                            action(i, key(i)) unless that key is kNone; in order, for equal keys
//   link<bits>(first, count, load, key, heads, put)
//                            from the last index to 0, unless key(load(i)) is kNone: puts first + i
//                            into `heads` there, with put(first + i, what it replaces) right after
//   sum(count, value)        the sum of the int64 values
//   fastest(count, speed)    the lowest index of the highest speed, or kNone if all are 0
//   gather(count, load, use) use(i, load(i)) for every index, with several loads in flight
//   exchange(place, value)   stores the int atomically, and returns what was there
//   add(place, value)        likewise adds it. All items of a task see their additions in order.
//   scan(count, value, put)  put(i, the sum of the values up to and including that of i)
//   store(place, value)      a write that all lanes see afterwards
template <class Lanes>
struct Tree {
  Node* nodes;
  int size;
  bool is_chain;
  int listed = 0;  // `nodes` goes on to here, with nodes that were given no row

  SPECDEC_INLINE bool is_used(int node) const { return node < size && nodes[node].token >= 0; }

  // Children follow their parent, so a walk ends whatever `parent` holds.
  template <class Test>
  SPECDEC_INLINE int find_child(int node, int after, int end, Test test) const {
    if (is_chain) {
      return after == node && node + 1 < end && test(nodes[node + 1].token) ? node + 1 : kNone;
    }
    return Lanes::first(after + 1, end,
                        [&](int n) { return nodes[n].parent == node && test(nodes[n].token); });
  }

  SPECDEC_INLINE int next_child(int node, int after) const {
    return find_child(node, after, size, [](int token) { return token >= 0; });
  }

  SPECDEC_INLINE int first_child(int node) const { return next_child(node, node); }

  SPECDEC_INLINE bool has_child_without_row(int node) const {
    return find_child(node, size - 1, listed, [](int token) { return token >= 0; }) != kNone;
  }

  SPECDEC_INLINE int child_holding(int node, int token) const {
    return find_child(node, node, size, [=](int held) { return held == token; });
  }

  // The range is narrowed to the children that are in it.
  SPECDEC_INLINE Siblings siblings(int node, int begin, int end) const {
    const auto is_child = [&](int n) { return nodes[n].parent == node && nodes[n].token >= 0; };
    const int first = is_chain ? (begin <= node + 1 && node + 1 < end ? node + 1 : kNone)
                               : Lanes::first(begin, end, is_child);
    if (first == kNone) return {nodes, node, 0, 0};
    return {nodes, node, first,
            end - Lanes::first(0, end, [&](int back) { return is_child(end - 1 - back); })};
  }

  SPECDEC_INLINE bool repeats(int child, const Siblings& others) const {
    return Lanes::first(others.begin, others.end, [&](int n) {
             return nodes[n].parent == others.parent && nodes[n].token == nodes[child].token;
           }) != kNone;
  }

  // Whether `node`, which does not precede `top`, is that node or one of its descendants.
  SPECDEC_INLINE bool is_under(int node, int top) const {
    while (!is_chain && node > top) node = nodes[node].parent;
    return node >= top;
  }

  SPECDEC_INLINE int depth_of(int node) const {
    if (is_chain) return node;
    int depth = 0;
    // The bound shows the compiler that this ends, so that it can drop a call that is not needed.
    for (; node > 0 && depth < kMaxNodes; node = nodes[node].parent) ++depth;
    return depth;
  }
};

}  // namespace specdec
