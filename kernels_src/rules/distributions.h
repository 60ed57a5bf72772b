// A request's target and draft distributions. They open its nodes, and answer the questions of
// rules/walk.h by asking the backend for passes over the rows.
#pragma once

#include "rules/filters/node_filter.h"
#include "rules/request.h"
#include "rules/sparse_residual.h"

namespace specdec {

// `Passes` is the backend. It provides:
//   start(pass), finish(pass)  a pass and its result; on a GPU, work between the two is free
//   drawn_logit(p, token)      the logit of the token that was drawn last
//   as_compiled(row)           the same row, with constants for what the backend was compiled for
//   Lanes                      what the walk runs on
//   kTakesQ, kTakesFixed       whether calls may come with a dense q, and without any
//   kTakesLists, draft_list()  whether they may come with a sparse q, and room for one node's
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
  static constexpr bool kSampled = Passes::kTakesQ || Passes::kTakesLists;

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
    if (kSampled && batch_.rule == Rule::kBlock) return Rule::kBlock;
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

  // Completes the pass that `ask_for` started, and stores what it found in the node. Returns false
  // if the row needs mending instead, and so has to be asked for again.
  SPECDEC_INLINE bool open(int node) {
    const int child = tree_.first_child(node);
    const Pass pass = row_stats_of(node, child);
    const bool is_listed = pass.with_q && is_sparse();
    const bool is_dense = Passes::kTakesQ && pass.with_q && !is_listed;
    if (is_listed) read_list(node);
    const int draft = pass.with_q ? tree_.nodes[child].token : kNone;
    uint32_t p_bits = 0, q_bits = 0;
    if (pass.with_q) p_bits = pass.p.load(draft);
    if (is_dense) q_bits = pass.q.load(draft);
    const float coin = pass.with_q ? noise(Purpose::kAccept, child).coin() : 0.f;
    // An edit waits for memory itself, so it is made during the pass.
    float p_logit = Passes::kEdits && pass.with_q ? pass.p.decode(draft, p_bits) : 0.f;
    const auto [p, q] = passes_.finish(pass);
    last_opened_ = node;
    Mending mending = tree_.nodes[node].opened.mending;
    if (!is_finite(p.max)) {
      const bool is_mendable = mending.learn(p.max);
      Lanes::store(tree_.nodes[node].opened,
                   {kBadTarget, mending, is_mendable ? OpenedNode::kClosed : 0});
      return !is_mendable;
    }

    OpenedNode opened{0,      mending, p.token, p.max, p.mass, {q.max},
                      q.mass, 0,       0,       coin,  p.mass, Cutoff::at(-INFINITY)};
    const int token = pass.with_q ? tree_.nodes[child].token : p.token;
    if (!Passes::kEdits && pass.with_q) p_logit = mending.apply(pass.p.row.decode(p_bits));
    if (is_dense) {
      if (!is_finite(q.max)) opened.status = kBadDraft;
      opened.first_q = q_of(opened, pass.q.row.decode(q_bits));
    } else if (is_listed) {
      if (passes_.draft_list().count() == 0) opened.status = kBadDraft;
      opened.unlisted = q.token, opened.first_q = q_of(entry_of(child));
    }
    if (pass.with_q) opened.first_p = p_of(opened, token, p_logit);
    Lanes::store(tree_.nodes[node].opened, opened);
    if constexpr (kFilters) {
      if (request_.scale > 0.f && request_.filters.any()) {
        filter(node, child, {token, pass.with_q ? p_logit : passes_.drawn_logit(pass.p, token)});
      }
    }
    return true;
  }

  SPECDEC_INLINE void attend(int node) {
    if (!has_list(node) || tree_.first_child(node) == kNone) return;
    DraftList& list = passes_.draft_list();
    if (!list.is_of(node)) read_list(node);
    list.template read_p_logits<Lanes>(pass_over(node, Pass::kRowStats).p);
  }

  SPECDEC_INLINE bool knows(int node, int child) const {
    return !Passes::kTakesTrees || !has_list(node) || entry_of(child).token != kNone;
  }

  SPECDEC_INLINE Chance<float> chance(int node, int child) const {
    const OpenedNode& opened = tree_.nodes[node].opened;
    if (is_first(node, child)) return {opened.first_p, opened.first_q};
    const int token = tree_.nodes[child].token;
    if (has_list(node) || !(Passes::kTakesQ || Passes::kTakesFixed)) {
      const DraftList::Entry entry = entry_of(child);
      return {p_of(opened, token, entry.p_logit), q_of(entry)};
    }
    const Pass pass = pass_over(node, Pass::kRowStats);
    const uint32_t p_bits = pass.p.load(token), q_bits = Passes::kTakesQ ? pass.q.load(token) : 0;
    return {p_of(opened, token, pass.p.decode(token, p_bits)),
            q_of(opened, pass.q.row.decode(q_bits))};
  }

  SPECDEC_INLINE Residual<float> residual(int node, float w, float tau, const Siblings& without) {
    if (Passes::kTakesLists && (!Passes::kTakesQ || is_sparse())) {
      // Most such sums are for the next sibling, so the draw is left to `redeem`.
      const Siblings fixed = Passes::kTakesTrees ? without : Siblings{};
      const float mass = sparse_residual(node, w, tau, fixed).mass();
      return {mass, mass > 0.f ? fixed.begin : kNone};
    }
    Pass pass = residual_of(node, tree_.nodes[node].opened, w, tau);
    if (Passes::kTakesTrees) pass.without = without;
    // Under the token rule, a chain ends with this draw and has no use for the mass.
    pass.wants_only_token = !Passes::kTakesTrees && rule() == Rule::kToken && pass.with_q &&
                            last_opened_ == node && !(kFilters && request_.filters.any());
    const Reduction reduction = run(pass);
    return {reduction.mass, reduction.token};
  }

  // With a sparse q the ticket is the first fixed sibling, or 0. Otherwise it is the token itself.
  SPECDEC_INLINE int redeem(int node, float w, float tau, int ticket) {
    if (!has_list(node)) return ticket;
    const bool has_fixed = Passes::kTakesTrees && ticket > 0;
    const auto left = sparse_residual(
        node, w, tau,
        has_fixed ? tree_.siblings(node, ticket, tree_.size) : Siblings{nullptr, 0, 0, 0});
    const int token = left.draw(noise(Purpose::kRedraw, node).backup());
    return token == left.kUnlisted ? draw_unlisted(node) : token;
  }

  SPECDEC_INLINE float q_without(int node, const Siblings& without) {
    if (Passes::kTakesLists && (!Passes::kTakesQ || is_sparse())) {
      const DraftList& list = passes_.draft_list();
      float rest = 0.f;
      Lanes::each(list.count(),
                  [&](int i) { rest += without.hold(list[i].token) ? 0.f : q_of(list[i]); });
      return Lanes::total(rest);
    }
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
  SPECDEC_INLINE bool is_sampled() const { return kSampled && request_.draft_scale > 0.f; }

  SPECDEC_INLINE bool is_sparse() const {
    return Passes::kTakesLists && is_sampled() && (!Passes::kTakesQ || batch_.has_lists());
  }

  // Whether the node has a list, which may be a bad one.
  SPECDEC_INLINE bool has_list(int node) const {
    return is_sparse() && tree_.nodes[node].opened.token == kNone;
  }

  SPECDEC_INLINE void read_list(int node) {
    const int64_t slot = request_.span.slot;
    passes_.draft_list().template read<Lanes>(node, batch_.list_at(slot, node),
                                              batch_.listed_probs.at(slot, node));
  }

  SPECDEC_INLINE DraftList::Entry entry_of(int child) const {
    return passes_.draft_list().template find<Lanes>(tree_.nodes[child].token);
  }

  SPECDEC_INLINE auto sparse_residual(int node, float w, float tau, const Siblings& without) const {
    const auto p_of_entry = [this, node](const DraftList::Entry& entry) {
      return p_of(tree_.nodes[node].opened, entry.token, entry.p_logit);
    };
    return SparseResidual<Lanes, decltype(p_of_entry)>(passes_.draft_list(), p_of_entry, w, tau,
                                                       without);
  }

  // The draw of the first pass serves unless the filters drop it, or the list was bad.
  SPECDEC_INLINE int draw_unlisted(int node) {
    const OpenedNode& opened = tree_.nodes[node].opened;
    Pass pass = residual_of(node, opened, 1.f, 0.f);
    if (!opened.status) {
      const int token = opened.unlisted;
      if (!kFilters || token == kNone || !request_.filters.any()) return token;
      if (opened.cut.keeps(token, pass.p.logit(token))) return token;
      pass.listed = batch_.list_at(request_.span.slot, node);
    }
    pass.noise = pass.noise.again(1);
    return run(pass).token;
  }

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

  SPECDEC_INLINE float q_of(const DraftList::Entry& entry) const {
    return entry.token == kNone ? 0.f : entry.q * reciprocal(passes_.draft_list().total());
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
    pass.p.mending = tree_.nodes[node].opened.mending;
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
    if (pass.with_q && is_sparse()) {
      pass.listed = batch_.list_at(request_.span.slot, node);
    } else if (!is_sampled() || node == 0) {
      // `sample` uses this stream at the same position, so fixed drafts cannot change the text.
      pass.noise =
          Noise::of(request_.key, request_.offset + tree_.depth_of(node), Purpose::kSample, 0);
    }
    if (Passes::kTakesNotes && batch_.notes.data) ask_for_notes(node, pass);
    return pass;
  }

  SPECDEC_INLINE void ask_for_notes(int node, Pass& pass) const {
    const bool is_scaled = !pass.argmax && request_.scale != kLog2E;
    // The notes describe the row without mending, so that their reader finds the need for it too.
    pass.notes = pass.p.mending.found ? nullptr : batch_.notes.at(request_.index, node);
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
