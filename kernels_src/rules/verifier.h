// Joins the walk to a request's rows: turns its questions into passes, and writes its verdict.
#pragma once

#include "rules/pass.h"
#include "rules/request.h"
#include "rules/walk.h"

namespace specdec {

// `Passes` is the backend:
//   start(pass), finish(pass)  a pass and its tallies; what lies between costs a GPU no time
//   Lanes                      what the walk runs on
//   kTakesQ                    false where the code for sampled drafts is to be left out
template <class Passes>
class Verifier {
 public:
  using Real = float;
  using Lanes = typename Passes::Lanes;
  using Walk = specdec::Walk<Lanes, Verifier>;

  // `nodes` has been filled by `read_node`. `path` has room for as many entries.
  SPECDEC_INLINE Verifier(const VerifyArgs& args, const Request& request, Passes& passes,
                          Node* nodes, int* path)
      : args_(args),
        request_(request),
        passes_(passes),
        tree_{nodes, request.span.rows},
        path_(path) {}

  SPECDEC_INLINE Walk start() const { return Walk(tree_, path_, is_sampled()); }

  SPECDEC_INLINE void open(int node) {
    Opened opened{};
    if (node < tree_.size && tree_.nodes[node].token >= 0) opened = survey(node);
    Lanes::store(tree_.nodes[node].opened, opened);
  }

  SPECDEC_INLINE void write(const Walk& walk) const {
    Lanes::each(args_.nodes, [&](int depth) {
      const int token = depth < walk.depth    ? tree_.nodes[path_[depth + 1]].token
                        : depth == walk.depth ? walk.token
                                              : -1;
      args_.out_tokens.put(request_.index, depth, token);
    });
    const int status = request_.status | walk.status | tree_status_;
    Lanes::each(1, [&](int) {
      args_.out_accepted.put(request_.index, 0, walk.depth);
      args_.out_status.put(request_.index, 0, status);
    });
  }

  // The rest of the public part is the `Laws` of walk.h.

  SPECDEC_INLINE Chance<float> chance(int node, int) const {
    const Opened& opened = tree_.nodes[node].opened;
    return {opened.first_p, opened.first_q};
  }

  SPECDEC_INLINE int residual(int node, float tau) {
    const Opened& opened = tree_.nodes[node].opened;
    Pass pass = pass_over(node, Pass::kResidual);
    pass.p.max = opened.p_max;
    pass.p.factor = reciprocal(opened.p_mass);
    pass.with_q = tau > 0.f;  // otherwise the row may be broken
    pass.q.max = pass.with_q ? opened.q_max : 0.f;
    pass.q.factor = pass.with_q ? tau / opened.q_mass : 0.f;
    pass.draws = true;
    passes_.start(pass);
    return passes_.finish(pass).p.token;
  }

  SPECDEC_INLINE bool accepts(int node, int, float probability) const {
    return tree_.nodes[node].opened.first_coin < probability;
  }

 private:
  SPECDEC_INLINE bool is_sampled() const { return Passes::kTakesQ && request_.draft_scale > 0.f; }

  SPECDEC_INLINE Noise noise(Purpose purpose, int node) const {
    return Noise::of(request_.key, request_.offset, purpose, node);
  }

  SPECDEC_INLINE Pass pass_over(int node, Pass::Kind kind) const {
    Pass pass{};
    pass.kind = kind;
    pass.p.row = args_.target.at(request_.index, request_.span.first_row + node);
    pass.p.scale = request_.scale;
    pass.noise = noise(Purpose::kRedraw, node);
    if (Passes::kTakesQ) {
      pass.q.row = args_.draft.at(request_.index, node);
      pass.q.scale = request_.draft_scale;
    }
    return pass;
  }

  SPECDEC_INLINE Opened survey(int node) {
    const int child = tree_.first_child(node);
    Pass pass = pass_over(node, Pass::kSurvey);
    pass.with_q = is_sampled() && child != kNone;
    if (child != kNone)
      pass.likely_next = pass.p.row.data + (child - node) * args_.target.row_stride;
    pass.draws = !pass.with_q && request_.scale > 0.f;
    if (!is_sampled() || node == 0) {
      // The very stream that `sample` uses at this position, so fixed drafts cannot change the
      // text.
      pass.noise = Noise::of(request_.key, request_.offset + node, Purpose::kSample, 0);
    }
    passes_.start(pass);
    uint32_t p_bits = 0, q_bits = 0;
    float coin = 0.f;
    if (pass.with_q) {
      p_bits = pass.p.row.load(tree_.nodes[child].token);
      q_bits = pass.q.row.load(tree_.nodes[child].token);
      coin = noise(Purpose::kAccept, child).coin();
    }
    if (node == 0) tree_status_ = check_tree();
    const auto [p, q] = passes_.finish(pass);

    Opened opened{
        is_finite(p.max) ? 0 : kBadTarget, p.token, p.max, p.mass, q.max, q.mass, 0, 0, coin};
    if (pass.with_q) {
      if (!is_finite(q.max)) opened.status |= kBadDraft;
      opened.first_p = weight(pass.p.row.decode(p_bits), p.max, pass.p.scale) * reciprocal(p.mass);
      opened.first_q = weight(pass.q.row.decode(q_bits), q.max, pass.q.scale) * reciprocal(q.mass);
    }
    return opened;
  }

  // Whatever follows the end of a chain is padding, and may hold anything.
  SPECDEC_INLINE int check_tree() const {
    const int end = Lanes::first(1, tree_.size, [&](int n) { return tree_.nodes[n].token < 0; });
    return end != kNone && tree_.nodes[end].token == Node::kOutOfRange ? kBadToken : 0;
  }

  const VerifyArgs& args_;
  const Request request_;
  Passes& passes_;
  const Tree<Lanes> tree_;
  int* const path_;
  int tree_status_ = 0;
};

}  // namespace specdec
