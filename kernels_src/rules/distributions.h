// A request's target and draft distributions. They open its nodes, and answer the questions of
// rules/walk.h by asking the backend for passes over the rows.
#pragma once

#include "rules/filters/node_filter.h"
#include "rules/request.h"

namespace specdec {

// `Passes` is the backend. It provides:
//   start(pass), finish(pass)  a pass and its result; on a GPU, work between the two is free
//   as_compiled(row)           the same row, with constants for what the backend was compiled for
//   Lanes                      what the walk runs on
//   kTakesQ, kTakesFixed       whether calls may come with q, and without
//   kTakesTrees, kTakesChains  likewise
//   kMapsVocabulary            whether q may number its tokens differently
//   kFilters                   whether they may use top-k, top-p and min-p
//   kEdits, edits()            whether they may have edits, and then the request's
//   kTakesNotes                whether it fills in `Batch::notes`
//   kAnyRule                   whether they may have a rule other than kRule
template <class Passes>
class Distributions {
 public:
  using Real = float;
  using Lanes = typename Passes::Lanes;
  static constexpr bool kFilters = Passes::kFilters;

  SPECDEC_INLINE Distributions(const Batch& batch, const Request& request, Passes& passes,
                               Tree<Lanes> tree)
      : batch_(batch), request_(request), passes_(passes), tree_(tree) {}

  SPECDEC_INLINE Drafting drafting() const {
    if (!is_sampled()) return Drafting::kFixed;
    return Passes::kTakesTrees ? batch_.drafting : Drafting::kWithReplacement;
  }

  // A rule that does not apply to a request gives way to the match or token rule.
  SPECDEC_INLINE Rule rule() const {
    if (!Passes::kAnyRule) return Passes::kRule;
    if (Passes::kTakesQ && batch_.rule == Rule::kBlock) return Rule::kBlock;
    if (Passes::kTakesFixed && batch_.rule == Rule::kTypical && request_.scale > 0.f)
      return Rule::kTypical;
    const bool longest =
        Passes::kTakesFixed && Passes::kTakesTrees && batch_.rule == Rule::kLongest;
    return longest ? Rule::kLongest : Rule::kToken;
  }

  SPECDEC_INLINE int rank(int node) const { return int(batch_.ranks.get(request_.index, node)); }

  SPECDEC_INLINE void ask_for(int node) {
    passes_.start(row_stats_of(node, tree_.first_child(node)));
  }

  // Completes the pass that `ask_for` started, and stores what it found in the node.
  SPECDEC_INLINE void open(int node) {
    const int child = tree_.first_child(node);
    const Pass pass = row_stats_of(node, child);
    uint32_t p_bits = 0, q_bits = 0;
    float coin = 0.f;
    if (pass.with_q) {
      p_bits = pass.p.load(tree_.nodes[child].token);
      q_bits = pass.q.load(tree_.nodes[child].token);
      coin = noise(Purpose::kAccept, child).coin();
    }
    const int draft = pass.with_q ? tree_.nodes[child].token : kNone;
    // An edit waits for memory itself, so it is made during the pass.
    const float edited = Passes::kEdits ? pass.p.decode(draft, p_bits) : 0.f;
    const auto [p, q] = passes_.finish(pass);
    last_opened_ = node;
    if (!is_finite(p.max)) return Lanes::store(tree_.nodes[node].opened, {kBadTarget, 0});

    OpenedNode opened{
        0, p.token, p.max, p.mass, q.max, q.mass, 0, 0, coin, p.mass, Cutoff::at(-INFINITY)};
    const int token = pass.with_q ? tree_.nodes[child].token : p.token;
    const float p_logit = Passes::kEdits ? edited : pass.p.row.decode(p_bits);
    if (pass.with_q) {
      if (!is_finite(q.max)) opened.status = kBadDraft;
      opened.first_p = p_of(opened, token, p_logit);
      opened.first_q = q_of(opened, pass.q.row.decode(q_bits));
    }
    Lanes::store(tree_.nodes[node].opened, opened);
    if constexpr (kFilters) {
      if (request_.scale > 0.f && request_.filters.any()) {
        filter(node, child, {token, pass.with_q ? p_logit : pass.p.logit(token)});
      }
    }
  }

  SPECDEC_INLINE Chance<float> chance(int node, int child) const {
    const OpenedNode& opened = tree_.nodes[node].opened;
    if (is_first(node, child)) return {opened.first_p, opened.first_q};
    const Pass pass = pass_over(node, Pass::kRowStats);
    const int token = tree_.nodes[child].token;
    const uint32_t p_bits = pass.p.load(token), q_bits = Passes::kTakesQ ? pass.q.load(token) : 0;
    return {p_of(opened, token, pass.p.decode(token, p_bits)),
            q_of(opened, pass.q.row.decode(q_bits))};
  }

  SPECDEC_INLINE Residual<float> residual(int node, float w, float tau, const Siblings& without) {
    Pass pass = residual_of(node, tree_.nodes[node].opened, w, tau);
    if (Passes::kTakesTrees) pass.without = without;
    // Under the token rule, a chain ends with this draw and has no use for the mass.
    pass.wants_only_token = !Passes::kTakesTrees && rule() == Rule::kToken && pass.with_q &&
                            last_opened_ == node && !(kFilters && request_.filters.any());
    const Reduction reduction = run(pass);
    return {reduction.mass, reduction.token};
  }

  SPECDEC_INLINE float q_without(int node, const Siblings& without) {
    // The rest of q is summed as max(0 + q, 0).
    Pass pass = residual_of(node, tree_.nodes[node].opened, 0.f, -1.f);
    pass.cutoff = Cutoff::at(INFINITY);
    pass.has_stripe_stats = false;
    pass.without = without;
    return run(pass).mass;
  }

  SPECDEC_INLINE bool accepts(int node, int child, float bound) const {
    const float first_coin = tree_.nodes[node].opened.first_coin;
    return (is_first(node, child) ? first_coin : noise(Purpose::kAccept, child).coin()) < bound;
  }

  SPECDEC_INLINE bool stops(int node, float bound) const {
    return noise(Purpose::kStop, node).coin() < bound;
  }

  SPECDEC_INLINE float typical_bound(int node) {
    Pass pass = residual_of(node, tree_.nodes[node].opened, 1.f, 0.f);
    pass.entropy = true;
    return fminf(batch_.typical_threshold, batch_.typical_alpha * power_of_two(-run(pass).mass));
  }

  // This is taken before the filters. Any lane may ask about any node that has been opened.
  SPECDEC_INLINE float log_probability(int node, int token) const {
    const OpenedNode& opened = tree_.nodes[node].opened;
    if (!(opened.p_mass > 0.f)) return NAN;
    const ScaledRow p = pass_over(node, Pass::kRowStats).p;
    const float logit = request_.scale > 0.f ? p.logit(token) : opened.p_max;
    return (logit - opened.p_max) * p.scale * kLn2 - logf(opened.p_mass);
  }

 private:
  SPECDEC_INLINE bool is_sampled() const { return Passes::kTakesQ && request_.draft_scale > 0.f; }

  SPECDEC_INLINE bool is_first(int node, int child) const {
    if (Passes::kTakesFixed && !is_sampled()) return false;
    return !Passes::kTakesTrees || child == tree_.first_child(node);
  }

  SPECDEC_INLINE static float kept_mass(const OpenedNode& opened) {
    return kFilters ? opened.kept_mass : opened.p_mass;
  }

  SPECDEC_INLINE float p_of(const OpenedNode& opened, int token, float logit) const {
    if (kFilters) logit = opened.cut.apply(token, logit);
    return weight(logit, opened.p_max, request_.scale) * reciprocal(kept_mass(opened));
  }

  SPECDEC_INLINE float q_of(const OpenedNode& opened, float logit) const {
    return weight(logit, opened.q_max, request_.draft_scale) * reciprocal(opened.q_mass);
  }

  SPECDEC_INLINE Noise noise(Purpose purpose, int node) const {
    return Noise::of(request_.key, request_.offset, purpose, node);
  }

  SPECDEC_INLINE Reduction run(const Pass& pass) {
    passes_.start(pass);
    return passes_.finish(pass).p;
  }

  SPECDEC_INLINE Pass pass_over(int node, Pass::Kind kind) const {
    const int64_t row = request_.span.first_row + node;
    Pass pass{};
    pass.kind = kind;
    pass.cutoff = Cutoff::at(-INFINITY);
    pass.noise = noise(Purpose::kRedraw, node);
    pass.p.row = Passes::as_compiled(batch_.target.at(request_.index, row));
    pass.p.scale = request_.scale;
    if (Passes::kTakesQ) {
      pass.q.row = Passes::as_compiled(batch_.draft.at(request_.span.slot, node));
      pass.q.scale = request_.draft_scale;
      if (Passes::kMapsVocabulary) pass.q.vocabulary_map = batch_.vocabulary_map;
    }
    pass.p.allowed = reinterpret_cast<const uint32_t*>(batch_.allowed.at(request_.index, row).data);
    if constexpr (Passes::kEdits) {
      if (passes_.edits().any()) pass.p.edits = &passes_.edits(), pass.p.node = node;
    }
    // A greedy request's log-probabilities are those at temperature 1.
    if (request_.scale == 0.f && batch_.wants_logprobs) pass.p.scale = kLog2E;
    return pass;
  }

  SPECDEC_INLINE Pass row_stats_of(int node, int child) const {
    Pass pass = pass_over(node, Pass::kRowStats);
    pass.argmax = request_.scale == 0.f;
    pass.with_q = is_sampled() && child != kNone;
    pass.draws = !pass.with_q && !pass.argmax;
    if (!is_sampled() || node == 0) {
      // `sample` uses this stream at the same position, so fixed drafts cannot change the text.
      pass.noise =
          Noise::of(request_.key, request_.offset + tree_.depth_of(node), Purpose::kSample, 0);
    }
    if (Passes::kTakesNotes && batch_.notes.data) ask_for_notes(node, pass);
    return pass;
  }

  SPECDEC_INLINE void ask_for_notes(int node, Pass& pass) const {
    const bool is_scaled = !pass.argmax && request_.scale != kLog2E;
    pass.notes = batch_.notes.at(request_.index, node);
    pass.has_raw_notes = batch_.notes_are_raw && (pass.p.edits || is_scaled);
    if (pass.argmax && !pass.has_raw_notes) pass.p.scale = kLog2E;
  }

  SPECDEC_INLINE Pass residual_of(int node, const OpenedNode& opened, float w, float tau) const {
    Pass pass = pass_over(node, Pass::kResidual);
    pass.p.max = opened.p_max;
    pass.p.factor = w * reciprocal(kept_mass(opened));
    pass.with_q = tau != 0.f;  // otherwise the row may be broken
    pass.q.max = pass.with_q ? opened.q_max : 0.f;
    pass.q.factor = pass.with_q ? tau * reciprocal(opened.q_mass) : 0.f;
    if (!pass.with_q) pass.q.scale = 1.f;
    pass.draws = true;
    if (kFilters) pass.cutoff = opened.cut, pass.has_stripe_stats = last_opened_ == node;
    return pass;
  }

  // `candidate` is the first child's token, or else the one drawn from the unfiltered row.
  SPECDEC_INLINE void filter(int node, int child, Candidate candidate) {
    OpenedNode& opened = tree_.nodes[node].opened;
    const auto stats = [&] { return row_stats_of(node, child); };
    // Filtering only raises a kept token's probability, so a draft that passes without the filters
    // also passes with them, and its exact probability is not needed.
    const bool passes =
        rule() == Rule::kToken && drafting() != Drafting::kMixed && opened.plainly_passes();
    const bool needs_cut = (stats().with_q || rule() == Rule::kTypical) && !passes;
    NodeFilter filter(passes_, stats, request_.filters, request_.scale, opened, candidate);
    if (filter.apply(needs_cut) && stats().with_q)
      Lanes::store(opened.first_p,
                   p_of(opened, filter.candidate().token, filter.candidate().logit));
  }

  const Batch& batch_;
  const Request& request_;
  Passes& passes_;
  const Tree<Lanes> tree_;
  int last_opened_ = kNone;
};

}  // namespace specdec
