// Decides whether the filters keep a token, without another pass over the row.
//
// The pass that opens a node leaves each stripe's total weight and two of its largest logits. Those
// tokens are "known", and the others of the stripe are "hidden". Where the likely tokens lie in
// different stripes, this bounds the count and the mass above any logit tightly, so the exact cut
// seldom has to be found.
#pragma once

#include "rules/pass.h"
#include "rules/settings.h"

namespace specdec {

// Each filter keeps the likeliest tokens up to some place in the row, so together they are one cut.
struct Filters {
  int top_k;  // 0 is off
  float top_p, min_p;
  Convention convention;

  SPECDEC_INLINE bool any() const { return top_k > 0 || top_p < 1.f || min_p > 0.f; }

  // Whether a filter comes before top-p, which is then a share of what that filter leaves.
  SPECDEC_INLINE bool top_k_is_first() const {
    return top_k > 0 && convention != Convention::kSglang;
  }
  SPECDEC_INLINE bool min_p_is_first() const {
    return min_p > 0.f && convention == Convention::kVllm;
  }

  SPECDEC_INLINE bool narrows_top_p() const { return top_k_is_first() || min_p_is_first(); }

  // Whether top-k and top-p may cut between tokens of one logit. The lowest ids then stay.
  SPECDEC_INLINE bool splits_ties() const { return convention == Convention::kVllm; }
};

enum class Verdict { kKept, kDropped, kUnknown };

// `Passes` provides, besides what rules/distributions.h lists:
//   keep_stripe_stats(stats, max)  keeps the `StripeStats` of that pass, until it is called again
//   sum_stripes(value)             the sum of value(stripe) over those, an int or a float
template <class Passes>
class FilterBounds {
 public:
  const Filters& filters;
  const float &max, &mass, &scale;  // of the row

  SPECDEC_INLINE FilterBounds(Passes& passes, const Filters& filters, const OpenedNode& opened,
                              const float& scale, int size)
      : filters(filters),
        max(opened.p_max),
        mass(opened.p_mass),
        scale(scale),
        passes_(passes),
        stripes_(stripe_count(size)) {}

  SPECDEC_INLINE float logit_of(float weight) const { return max + log2f(weight) / scale; }

  SPECDEC_INLINE float min_p_cut() const {
    return filters.min_p > 0.f ? logit_of(filters.min_p) : -INFINITY;
  }

  // Whether a token stays whatever the others are. This needs no `StripeStats`.
  SPECDEC_INLINE bool surely_keeps(float logit) const {
    const float least = weigh(logit) * kUnder;
    const bool is_first = logit == max && (!filters.splits_ties() || mass < 2.f * kUnder);
    return is_first || (least >= filters.min_p && least > (1.f - filters.top_p) * mass &&
                        (filters.top_k == 0 || least * filters.top_k > mass));
  }

  // `kDropped` holds for every token with this logit.
  SPECDEC_INLINE Verdict judge(float logit) {
    if (logit == max && !filters.splits_ties()) return Verdict::kKept;
    if (logit < min_p_cut()) return Verdict::kDropped;
    const Head above = head_from(next_above(logit));
    const int k = filters.top_k;
    if (k > 0 && above.count >= k) return Verdict::kDropped;
    const Head ahead = filters.splits_ties() ? others_from(logit) : above;
    const bool fits = k == 0 || ahead.hidden < (k - ahead.count) * weigh(logit) * kUnder;
    if (filters.top_p == 1.f) return fits ? Verdict::kKept : Verdict::kUnknown;

    if (base_.most == 0.f) base_ = bound_base();
    if (above.known * kUnder > filters.top_p * base_.most) return Verdict::kDropped;
    const bool kept = fits && ahead.known + ahead.hidden < filters.top_p * base_.least * kUnder;
    return kept ? Verdict::kKept : Verdict::kUnknown;
  }

  // Keeps the tokens that come before this one, as far as min-p allows them.
  SPECDEC_INLINE Cutoff ahead_of(int token, float logit, Verdict verdict) const {
    if (filters.splits_ties() && verdict == Verdict::kUnknown) return {logit, token - 1};
    return Cutoff::at(fmaxf(next_above(logit), min_p_cut()));
  }

  // Guesses a logit just under the k-th largest. The row tends to have about twice as many tokens
  // above its lowest known logit as are known, so this can guess for a k of up to twice the known
  // tokens.
  SPECDEC_INLINE float guess_kth() const {
    const int k = filters.top_k;
    if (k == 0 || k > 4 * stripes_) return -INFINITY;
    return count_from(max) >= k ? max : bracket(lesser(k, 2 * stripes_ - 2)).low;
  }

  // Returns a logit that at least top_k tokens reach, if the row has that many.
  SPECDEC_INLINE float under_kth() const {
    const float low = bracket(filters.top_k).low;
    return count_from(low) >= filters.top_k ? low : -FLT_MAX;
  }

 private:
  static constexpr float kUnder = 0.9998f;  // a margin that outweighs rounding

  // The tokens from some logit up: the count and mass of the known ones, and an upper bound on the
  // mass of the hidden ones.
  struct Head {
    int count;
    float known, hidden;
  };

  // The k-th largest known logit lies between these two. If fewer than k known tokens have any
  // weight, `low` is the logit at which weights become 0.
  struct Bracket {
    float low, high;
  };

  // Bounds on the mass that top-p is a share of.
  struct Base {
    float least, most;
  };

  SPECDEC_INLINE float weigh(float logit) const { return weight(logit, max, scale); }

  SPECDEC_INLINE int count_from(float cutoff) const {
    return passes_.sum_stripes(
        [&](const StripeStats& s) { return (s.max >= cutoff) + (s.second >= cutoff); });
  }

  SPECDEC_INLINE Head head_from(float cutoff) const {
    const auto known = [&](const StripeStats& s) {
      return (s.max >= cutoff ? s.max_weight : 0.f) + (s.second >= cutoff ? s.second_weight : 0.f);
    };
    const float least = weigh(cutoff) * kUnder;
    const auto hidden = [&](const StripeStats& s) {
      return (s.max >= cutoff) & (s.rest >= least) ? s.rest : 0.f;
    };
    return {count_from(cutoff), passes_.sum_stripes(known), passes_.sum_stripes(hidden)};
  }

  // The same from a token's own logit up, without that token. It is taken off the known mass even
  // if it is hidden, so only the sum of the two masses is meaningful.
  SPECDEC_INLINE Head others_from(float logit) const {
    const Head all = head_from(logit);
    return {all.count - 1, all.known - weigh(logit), all.hidden};
  }

  SPECDEC_INLINE Base bound_base() const {
    const Base base = filters.top_k_is_first() ? bound_top_k() : Base{mass, mass};
    if (!filters.min_p_is_first()) return base;
    const Head left = head_from(min_p_cut());
    return {fminf(base.least, left.known), fminf(base.most, left.known + left.hidden)};
  }

  SPECDEC_INLINE Base bound_top_k() const {
    const int k = filters.top_k;
    const Bracket kth = bracket(k);
    const Head head = head_from(kth.low);
    if (head.count < k) return {head.known, mass};
    return {head.known - (head.count - k) * weigh(kth.high), head.known + head.hidden};
  }

  // A binary search for -log2(weight), the "depth", between 1/2 and 128. It bisects the bits of
  // that float, so the bracket's width is relative to the depth.
  SPECDEC_INLINE Bracket bracket(int k) const {
    const float unit = reciprocal(scale);
    const auto logit_at = [&](int depth) {
      return fmaxf(max - bit_cast<float>(depth) * unit, -FLT_MAX);
    };
    const int shallowest = bit_cast<int>(0.5f);
    int depth = shallowest, step = 8 << 23;
    SPECDEC_NO_UNROLL
    for (int halvings = 0; halvings < 8; ++halvings) {
      step /= 2;
      if (count_from(logit_at(depth + step)) < k) depth += step;
    }
    return {logit_at(depth + step), depth > shallowest ? logit_at(depth) : max};
  }

  Passes& passes_;
  const int stripes_;
  Base base_{};
};

}  // namespace specdec
