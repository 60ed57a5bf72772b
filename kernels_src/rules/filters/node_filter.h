// Applies top-k, top-p and min-p to a node, by rejection sampling wherever that is possible.
//
// A draw from any superset of the kept tokens has the right distribution if it turns out to be
// kept. So the token drawn from the unfiltered row is tested first, against the cheap bounds of
// bounds.h. If it is dropped, the backup draw of the same pass is tested, then draws from the
// tokens above the last candidate, and at last one is drawn from the exact cut of radix_select.h.
#pragma once

#include "rules/filters/radix_select.h"

namespace specdec {

// A GPU has few registers, and this is where it needs the most. So the filters hold little. They
// read and write the node where it is stored, and `stats()` describes its pass anew each time.
//
// `Passes` provides, besides what the other filters need:
//   backup_draw(stats, max, logit)  an independent draw from the stripes that reach above `logit`
template <class Passes, class Stats>
class NodeFilter {
 public:
  // `stats()` gives the pass that has just opened the node.
  SPECDEC_INLINE NodeFilter(Passes& passes, const Stats& stats, const Filters& filters,
                            const float& scale, OpenedNode& opened, Candidate candidate)
      : passes_(passes),
        stats_(stats),
        opened_(opened),
        bounds_(passes, filters, opened, scale, stats().p.row.size),
        candidate_(candidate) {}

  SPECDEC_INLINE Candidate candidate() const { return candidate_; }

  // Leaves a kept token in the node, if it draws one. Returns whether the node now holds the exact
  // cutoff and the mass above it, as it always does with `needs_cut`.
  SPECDEC_INLINE bool apply(bool needs_cut) {
    if (!needs_cut && bounds_.surely_keeps(candidate_.logit)) return false;
    passes_.keep_stripe_stats(stats_(), opened_.p_max);
    is_kept_ = stats_().with_q && needs_cut;  // a draft is never replaced, so it needs no verdict
    for (int turn = 0;; ++turn) {
      const Verdict verdict = is_kept_ ? Verdict::kKept : bounds_.judge(candidate_.logit);
      is_kept_ = verdict == Verdict::kKept;
      if (is_kept_ && !needs_cut) return false;
      const bool may_reject = !is_kept_ && stats_().draws && rejection_pays(verdict);
      if (may_reject && turn == 0 && verdict == Verdict::kDropped) {
        replace_with(passes_.backup_draw(stats_(), opened_.p_max, candidate_.logit));
        continue;
      }
      const bool is_exact = !may_reject || turn == kMostRejections;
      // In a conditional, nvcc 13.0 leaves a member undefined if it is left out after a call.
      const Cut cut = is_exact
                          ? RadixSelect<Passes, Stats>(passes_, stats_, bounds_).find()
                          : Cut{bounds_.ahead_of(candidate_.token, candidate_.logit, verdict), 0.f};
      narrow_to(cut, turn, needs_cut, !is_exact && verdict == Verdict::kUnknown);
      if (is_exact) return true;
    }
  }

 private:
  using Lanes = typename Passes::Lanes;

  static constexpr int kMostRejections = 4;

  // Drawing again does not pay on a row so flat that top-k keeps little of it, since the new draws
  // would be dropped too. Nor does it help where top-k is in doubt: a redraw sums weights, and
  // top-k needs a count.
  SPECDEC_INLINE bool rejection_pays(Verdict verdict) const {
    const Filters& filters = bounds_.filters;
    const bool is_flat = filters.top_k > 0 && filters.top_k < bounds_.mass;
    const bool needs_count = filters.top_k > 0 || filters.min_p_is_first();
    return !is_flat && !(needs_count && verdict == Verdict::kUnknown);
  }

  // Notes the cut in the node, and replaces a drawn candidate that lies below it. With `in_doubt`,
  // the cut is just above the candidate, which stays after all if top-p has room for it.
  SPECDEC_INLINE void narrow_to(const Cut& cut, int turn, bool needs_cut, bool in_doubt) {
    const bool redraws =
        stats_().draws && !is_kept_ && !cut.cutoff.keeps(candidate_.token, candidate_.logit);
    const bool needs_mass = cut.mass == 0.f && (needs_cut || stats_().with_q);
    Lanes::store(opened_.cut, cut.cutoff);
    Lanes::store(opened_.kept_mass, cut.mass);
    if (!redraws && !needs_mass) return;
    const Reduction above = draw_above(cut.cutoff, turn);
    Lanes::store(opened_.kept_mass, above.mass);
    is_kept_ =
        in_doubt && (above.token == kNone || above.mass < bounds_.filters.top_p * bounds_.mass);
    if (redraws && !is_kept_) replace_with(above.token);
  }

  SPECDEC_INLINE Reduction draw_above(Cutoff cutoff, int turn) const {
    Pass pass{stats_().p, {stats_().q.row, 1.f}, stats_().noise.again(turn)};
    pass.kind = Pass::kResidual;
    pass.p.max = opened_.p_max, pass.p.factor = 1.f;
    pass.draws = pass.has_stripe_stats = true;
    pass.cutoff = cutoff;
    passes_.start(pass);
    return passes_.finish(pass).p;
  }

  SPECDEC_INLINE void replace_with(int token) {
    Lanes::store(opened_.token, token);
    candidate_ = {token, passes_.drawn_logit(stats_().p, token)};
  }

  Passes& passes_;
  const Stats& stats_;
  OpenedNode& opened_;
  FilterBounds<Passes> bounds_;
  Candidate candidate_;
  bool is_kept_ = false;
};

}  // namespace specdec
