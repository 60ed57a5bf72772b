// Verifies one request from sampled tokens or probabilities. The walk is that of rules/walk.h, but
// only the row where it ends is read in full.
#pragma once

#include "core/noise.h"
#include "ops/from_probs/args.h"
#include "ops/from_probs/inverse_cdf.h"

namespace specdec {

// A request's working memory. A tree's links may lead to earlier nodes, but the walk needs children
// that follow their parent, in order. So it gets numbers of its own for the nodes that it comes to.
struct FromProbsScratch {
  struct Draw {
    Parts parts;
    float coins[Parts::kMaxCuts];
  };

  // By the caller's numbers.
  struct Linked {
    int first_child, next_sibling, token, pick;
    float coin;
    bool is_adopted;
  };

  Draw* draw;
  Node* nodes;
  Linked* linked;
  int* origins;  // the caller's number for each of `nodes`

  SPECDEC_INLINE FromProbsScratch(void* memory, int count)
      : draw(static_cast<Draw*>(memory)),
        nodes(reinterpret_cast<Node*>(draw + 1)),
        linked(reinterpret_cast<Linked*>(nodes + count)),
        origins(reinterpret_cast<int*>(linked + count)) {}

  static constexpr size_t bytes(int count) {
    return sizeof(Draw) + count * (sizeof(Node) + sizeof(Linked) + sizeof(int));
  }
};

// One request, and its `Distributions` for rules/walk.h.
template <class Lanes, Provided kProvided>
class FromProbsRequest : public DenseAnswers {
 public:
  using Real = float;

  SPECDEC_INLINE FromProbsRequest(const FromProbsArgs& args, int64_t index, void* memory)
      : args_(args),
        index_(index),
        scratch_(memory, args.nodes),
        tree_{scratch_.nodes, args.nodes, kProvided == Provided::kBoth || !args.first_child.data} {}

  SPECDEC_INLINE void verify() {
    Lanes::each(args_.nodes, [&](int n) { read(n); });
    constexpr Drafting kDrafting =
        kProvided == Provided::kBoth ? Drafting::kWithReplacement : Drafting::kFixed;
    Walk<Lanes, FromProbsRequest> walk(tree_, kDrafting, Rule::kToken, nullptr);
    for (bool goes_on = true; goes_on;) {
      const bool is_last = walk.depth == args_.max_depth;
      if (!tree_.is_chain && !is_last) adopt_children(walk.node);
      if (kProvided == Provided::kTarget) pick(walk.node, is_last);
      if (kProvided != Provided::kBoth && is_last) {
        walk.token = tree_.nodes[walk.node].opened.token;
        break;
      }
      goes_on = walk.advance(*this);
    }
    write(walk);
  }

  SPECDEC_INLINE Chance<float> chance(int node, int) const {
    const OpenedNode& opened = tree_.nodes[node].opened;
    return {opened.first_p, opened.first_q};
  }

  SPECDEC_INLINE bool accepts(int node, int, float bound) const {
    return tree_.nodes[node].opened.first_coin < bound;
  }

  SPECDEC_INLINE Residual<float> residual(int node, float, float tau, const Siblings& without) {
    // One coin has too few bits for a rare token, so where the coins are ours each cut gets one.
    const bool own = kProvided == Provided::kBoth && !args_.coins.data;
    FromProbsScratch::Draw& draw = *scratch_.draw;
    Lanes::each(own ? Parts::kMaxCuts : 1, [&](int cut) {
      draw.coins[cut] = own ? own_coin(Purpose::kRedraw, cut) : number(args_.last_coin).real();
    });
    const ResidualRow weights{row(args_.p, node), row(args_.q, node), tau, without};
    return draw_in_order<Lanes>(weights, args_.token_limit, draw.parts, [&](int cut, float unused) {
      return own || cut == 0 ? draw.coins[cut] : unused;
    });
  }

  // The walk asks for these only under rules and ways of drafting that are not offered here.
  SPECDEC_INLINE float q_without(int, const Siblings&) const { return 1.f; }
  SPECDEC_INLINE bool stops(int, float) const { return true; }
  SPECDEC_INLINE float typical_bound(int) const { return 0.f; }
  SPECDEC_INLINE int rank(int) const { return 0; }

 private:
  SPECDEC_INLINE Number number(const Setting& setting) const { return setting.at(index_).load(); }

  SPECDEC_INLINE int origin_of(int node) const {
    return tree_.is_chain ? node : scratch_.origins[node];
  }

  SPECDEC_INLINE float* row(const Rows& rows, int node) const {
    return reinterpret_cast<float*>(const_cast<char*>(rows.at(index_, origin_of(node)).data));
  }

  SPECDEC_INLINE float own_coin(Purpose purpose, int which) const {
    const uint64_t key = key_for_row(number(args_.seed).integer(), index_);
    return Noise::of(key, number(args_.offset).integer(), purpose, which).coin();
  }

  SPECDEC_INLINE static int below(int limit, const Number& id) {
    return uint64_t(id.integer()) < uint64_t(limit) ? int(id.integer()) : kNone;
  }

  // Everything about a node that does not wait for the walk.
  SPECDEC_INLINE void read(int n) const {
    const auto load = [&](const Ids& ids, int column, bool exists) {
      return exists ? ids.at(index_, column).load() : Number{~0u, 0, false};
    };
    const bool is_tree = !tree_.is_chain;
    const Number token = load(args_.tokens, n - 1, n > 0),
                 draft = load(args_.tokens, n, kProvided == Provided::kBoth && n + 1 < args_.nodes),
                 child = load(args_.first_child, n, is_tree),
                 sibling = load(args_.next_sibling, n, is_tree),
                 pick = load(args_.picks, n, kProvided == Provided::kPicks),
                 coin = load(args_.coins, n, kProvided != Provided::kPicks && args_.coins.data);
    Node& node = tree_.nodes[n];
    const FromProbsScratch::Linked linked{
        below(args_.nodes, child),
        below(args_.nodes, sibling),
        below(args_.token_limit, token),
        kProvided == Provided::kPicks ? below(args_.token_limit, pick) : 0,
        coin.real(),
        n == 0};
    if (is_tree) scratch_.linked[n] = linked, scratch_.origins[n] = n;
    fill(node, is_tree ? kNone : n - 1, linked);
    if (kProvided != Provided::kBoth) return;
    node.opened.token = kNone;
    if (!args_.coins.data) node.opened.first_coin = own_coin(Purpose::kAccept, n);
    const Chance<float> first = chance_of(n, below(args_.token_limit, draft));
    node.opened.first_p = first.p, node.opened.first_q = first.q;
  }

  SPECDEC_INLINE static void fill(Node& node, int parent, const FromProbsScratch::Linked& linked) {
    node.token = linked.token;
    node.parent = parent;
    conclude(node.opened, linked.pick);
    node.opened.first_coin = linked.coin;
  }

  // A node with nothing to pick ends its request, with id 0.
  SPECDEC_INLINE static void conclude(OpenedNode& opened, int token) {
    opened.status = token == kNone ? kBadTarget : 0;
    opened.token = greater(token, 0);
  }

  // The walk ignores a draft whose q is 0. Peers want that only where there was no proposal, and
  // otherwise pass such a draft if p is positive, and fail one whose q is NaN.
  SPECDEC_INLINE Chance<float> chance_of(int node, int token) const {
    if (token == kNone) return {0.f, 0.f};
    const float p = row(args_.p, node)[token], q = row(args_.q, node)[token];
    if (q > args_.no_proposal) return {0.f, 0.f};
    return q != q ? Chance<float>{0.f, 1.f} : Chance<float>{p, fmaxf(q, FLT_MIN)};
  }

  // A link to a node that has been adopted before counts as none, so this ends whatever they hold.
  SPECDEC_INLINE void adopt_children(int node) {
    Lanes::each(1, [&](int) {
      for (int child = scratch_.linked[origin_of(node)].first_child; child != kNone;) {
        FromProbsScratch::Linked& linked = scratch_.linked[child];
        if (linked.is_adopted) return;
        linked.is_adopted = true;
        scratch_.origins[adopted_] = child;
        fill(tree_.nodes[adopted_++], node, linked);
        child = linked.next_sibling;
      }
    });
  }

  // Draws the target's token from p with the children's tokens lined up first: the node's coin
  // falls on one of them, or else the last coin chooses among the others.
  SPECDEC_INLINE void pick(int node, bool is_last) {
    const float coin = tree_.nodes[node].opened.first_coin;
    Siblings failed{tree_.nodes, node, 0, 0};
    float sum = 0.f;
    int token = kNone;
    for (int child = is_last ? kNone : tree_.first_child(node); child != kNone;
         child = tree_.next_child(node, child)) {
      if (tree_.repeats(child, failed)) continue;
      const int held = tree_.nodes[child].token;
      const float p = row(args_.p, node)[held];
      sum += fmaxf(p, 0.f);
      const float bound = sum / args_.divisor;
      if (p > 0.f && (p >= args_.sure || coin < bound || (args_.inclusive && coin == bound))) {
        token = held;
        break;
      }
      if (args_.q.first.data) Lanes::each(1, [&](int) { row(args_.q, node)[held] = p; });
      failed = {tree_.nodes, node, failed.is_empty() ? child : failed.begin, child + 1};
    }
    // If the failed children leave nothing, as rounding can have it, p itself is drawn from.
    SPECDEC_NO_UNROLL
    for (; token == kNone; failed = {}) {
      token = residual(node, 1.f, args_.subtracts && !failed.is_empty(), failed).token;
      if (failed.is_empty()) break;
    }
    Lanes::each(1, [&](int) { conclude(tree_.nodes[node].opened, token); });
  }

  SPECDEC_INLINE void write(const Walk<Lanes, FromProbsRequest>& walk) const {
    const int depth = walk.depth, last = walk.token;
    const auto passes_later = [&](int node) {
      const Chance<float> c = chance(node, node + 1);
      return node > depth && c.q > 0.f && accepts(node, node + 1, c.p / c.q);
    };
    const bool counts = kProvided == Provided::kBoth && args_.out_passed.cells.data;
    const int passed = depth + (counts ? int(Lanes::sum(args_.nodes - 1, passes_later)) : 0);
    Lanes::each(args_.nodes, [&](int d) {
      const int token = d < depth ? tree_.nodes[walk.node_at(d + 1)].token : d == depth ? last : -1;
      args_.out_tokens.put(index_, d, token);
      if (d <= depth) {
        const int node = origin_of(walk.node_at(d));
        args_.out_next.put(index_, node, token);
        args_.out_rows.put(index_, d, int32_t(index_ * args_.nodes + node));
      }
      if (d == 0) args_.out_accepted.put(index_, depth), args_.out_passed.put(index_, passed);
    });
  }

  const FromProbsArgs& args_;
  const int64_t index_;
  const FromProbsScratch scratch_;
  const Tree<Lanes> tree_;
  int adopted_ = 1;  // known only to the first lane, which does the adopting
};

}  // namespace specdec
