// Lists a row's likeliest tokens in order.
//
// The stripes' known logits bound the last of them, so one pass over a few stripes finds a list
// that is not much too long. Where ties or a flat row make it overflow, radix select finds the
// exact cut.
#pragma once

#include "rules/filters/radix_select.h"

namespace specdec {

struct Likeliest : Tally {
  bool has_all_ties;  // or else the list ends after exactly as many tokens as were wanted
};

// Lists at least the first `wanted` of the tokens that `within` keeps, or all of them. Also counts
// those whose logit is at least `least_counted`. The backend has kept the stripes' statistics of
// the pass that `stats()` gives.
//
// `Passes` provides, besides what the filters need:
//   survey(pass, survey)  a `kTop` pass, which returns a `Tally`
//   shortlist()           afterwards, the tokens that it listed
template <class Passes, class Stats>
SPECDEC_INLINE Likeliest find_likeliest(Passes& passes, const Stats& stats, const OpenedNode& row,
                                        int wanted, Cutoff within, float least_counted) {
  // At temperature 1, the bounds reach far enough down whatever the request's own is.
  const float scale = kLog2E;
  const Filters first{wanted, 1.f, 0.f, Convention::kVllm};
  const FilterBounds<Passes> bounds(passes, first, row, scale, stats().p.row.size);
  const Cutoff counted = within.and_also(Cutoff::at(fmaxf(least_counted, -FLT_MAX)));
  Cutoff listed = Cutoff::at(wanted > 0 ? bounds.under_kth() : INFINITY);
  // If nearly all the known logits are wanted, the lowest of them is a loose bound, and the list
  // would overflow.
  for (bool is_exact = wanted > 3 * kStripes / 2;; is_exact = true) {
    if (is_exact) listed = RadixSelect<Passes, Stats>(passes, stats, bounds).find_kth();
    listed = within.and_also(listed);
    Pass pass{stats().p};
    pass.kind = Pass::kTop, pass.has_stripe_stats = true;
    pass.cutoff = listed.or_else(counted);
    const Tally tally = passes.survey(pass, {listed, counted});
    if (is_exact || tally.listed <= Shortlist::kCapacity) return {tally, !is_exact};
  }
}

}  // namespace specdec
