// One request from its first node to its outputs.
#pragma once

#include "ops/verify/args.h"
#include "rules/distributions.h"

namespace specdec {

// `Passes` is as in rules/distributions.h. Its `kTakesMarks` says whether a call may have marks.
template <class Passes>
class Verifier {
 public:
  using Lanes = typename Passes::Lanes;

  // The nodes of `scratch` have been filled by `read_node`.
  SPECDEC_INLINE Verifier(const VerifyArgs& args, Request& request, Passes& passes,
                          const Scratch& scratch)
      : args_(args),
        request_(request),
        tree_{scratch.nodes, has_marks() && request.span.rows > 0 ? args.nodes : request.span.rows,
              Passes::kTakesChains && (!Passes::kTakesTrees || !args.parents.data), args.nodes},
        dists_(args, request, passes, tree_),
        walk_(tree_, dists_.drafting(), dists_.rule(), scratch.stack) {}

  SPECDEC_INLINE const Tree<Lanes>& tree() const { return tree_; }

  SPECDEC_INLINE int row_count() const { return has_marks() ? request_.span.rows : tree_.size; }

  // Whether opening the node takes a pass.
  SPECDEC_INLINE bool has_row(int node) const { return tree_.is_used(node) && !is_marked(node); }

  // Whether the request emits no more after the node's token. All lanes call this together.
  SPECDEC_INLINE bool ends_at(int node) const {
    return finish_after(tree_.nodes[node].token, tree_.depth_of(node)) != kGoesOn;
  }

  // The node that has to be open before `advance`.
  SPECDEC_INLINE int node() const { return walk_.node; }
  SPECDEC_INLINE bool can_leap() const { return walk_.can_leap(); }
  SPECDEC_INLINE bool needs_only_open_nodes() const { return walk_.needs_only_open_nodes(); }
  SPECDEC_INLINE void leap() { walk_.leap(); }
  SPECDEC_INLINE bool advance() { return walk_.advance(dists_); }

  // Opening a node takes these two calls, so that a GPU does nothing before it starts on the rows.
  // An unused node needs no pass. It is never reached, unless it is the root of a request that has
  // no rows. While `open` returns false, both are to be made again.
  SPECDEC_INLINE void ask_for(int node) {
    if (has_row(node)) dists_.ask_for(node);
  }

  SPECDEC_INLINE bool open(int node) {
    OpenedNode& opened = tree_.nodes[node].opened;
    if (!tree_.is_used(node)) return Lanes::store(opened, {}), true;
    if (is_marked(node)) return Lanes::store(opened, {0, {}, OpenedNode::kFinished}), true;
    const bool is_finished = ends_at(node);
    const bool is_open = dists_.open(node);
    if (is_finished) Lanes::store(opened, {0, {}, OpenedNode::kFinished});
    return is_open || is_finished;
  }

  // Flags bad drafts and parents. It is called once, at any time before `status`.
  SPECDEC_INLINE void check_drafts() {
    if (const int flags = request_.budget > 0 ? check_tree() | check_marks() : 0)
      Lanes::store(request_.status, request_.status | flags);
  }

  // These hold once the walk has ended.

  // A draft without a row is reported as the token that follows the accepted ones.
  SPECDEC_INLINE int accepted() const { return walk_.depth - is_marked(walk_.node); }

  // All lanes call this together.
  SPECDEC_INLINE int status() const {
    const int with_nan = Lanes::first(0, walk_.depth + 1, [&](int depth) {
      return tree_.nodes[walk_.node_at(depth)].opened.mending.has_nan();
    });
    return request_.status | walk_.status | (with_nan != kNone ? kBadTarget : 0);
  }

  SPECDEC_INLINE int emitted_token(int depth) const {
    return depth < walk_.depth       ? tree_.nodes[walk_.node_at(depth + 1)].token
           : depth < emitted_count() ? walk_.token
                                     : -1;
  }

  SPECDEC_INLINE void write() const {
    const int64_t index = request_.index;
    const int count = accepted();
    Lanes::each(args_.nodes, [&](int depth) {
      args_.out_tokens.put(index, depth, emitted_token(depth));
      if (!tree_.is_chain)
        args_.out_nodes.put(index, depth, depth <= count ? walk_.node_at(depth) : -1);
    });
    const int flags = status();
    Lanes::each(1, [&](int) {
      args_.out_accepted.put(index, 0, count);
      args_.out_status.put(index, 0, flags);
    });
    if (args_.out_emitted.data || args_.out_finish.data) write_ending();
    if (args_.out_logprobs.data) write_logprobs();
  }

 private:
  SPECDEC_INLINE bool has_marks() const { return Passes::kTakesMarks && args_.has_marks; }

  // All lanes call this together.
  SPECDEC_INLINE bool is_marked(int node) const {
    return has_marks() && Lanes::any(mark_at(args_, request_.index, node).exists());
  }

  SPECDEC_INLINE int check_marks() const {
    const auto is_edited = [&](int n) { return mark_at(args_, request_.index, n).is_edited(); };
    return has_marks() && Lanes::first(0, tree_.size, is_edited) != kNone ? kBadDraft : 0;
  }

  SPECDEC_INLINE void write_ending() const {
    const int emitted = emitted_count();
    const int last = emitted > walk_.depth ? walk_.token : tree_.nodes[walk_.node].token;
    const Finish finish = finish_after(last, emitted);
    Lanes::each(1, [&](int) {
      args_.out_emitted.put(request_.index, 0, emitted);
      args_.out_finish.put(request_.index, 0, finish);
    });
  }

  SPECDEC_INLINE void write_logprobs() const {
    Lanes::each(args_.nodes, [&](int depth) {
      const int token = emitted_token(depth);
      const float value = token < 0 ? 0.f : dists_.log_probability(walk_.node_at(depth), token);
      args_.out_logprobs.put(request_.index, depth, value);
    });
  }

  SPECDEC_INLINE int emitted_count() const {
    return walk_.depth + (walk_.token != OpenedNode::kFinished);
  }

  // Whether the request ends once it has emitted `count` tokens, the last being `token`.
  SPECDEC_INLINE Finish finish_after(int token, int count) const {
    const int stop = Lanes::first(0, args_.stop_count, [&](int i) {
      return args_.stop_tokens.get(request_.span.slot, i) == token;
    });
    if (stop != kNone && count > 0) return kStopToken;
    return count >= request_.budget ? kOutOfBudget : kGoesOn;
  }

  SPECDEC_INLINE int check_tree() const {
    const auto first = [&](auto test) {
      return Lanes::first(0, tree_.size, [&](int n) { return test(tree_.nodes[n]); });
    };
    if (tree_.is_chain) {
      // Whatever follows the end of a chain is padding, and may hold anything.
      const int end = first([](const Node& n) { return n.token < 0; });
      return end != kNone && tree_.nodes[end].token == Node::kOutOfRange ? kBadToken : 0;
    }
    const int wild = first([](const Node& n) { return n.token == Node::kOutOfRange; });
    const int lost = first(
        [](const Node& n) { return n.token != Node::kUnused && n.parent == Node::kOutOfRange; });
    return (wild != kNone ? kBadToken : 0) | (lost != kNone ? kBadTree : 0);
  }

  const VerifyArgs& args_;
  Request& request_;
  const Tree<Lanes> tree_;
  Distributions<Passes> dists_;
  Walk<Lanes, Distributions<Passes>> walk_;
};

// An engine's layout overloads this for its own arguments.
template <class Passes>
SPECDEC_INLINE void write_result(const VerifyArgs&, const Request&,
                                 const Verifier<Passes>& verifier) {
  verifier.write();
}

}  // namespace specdec
