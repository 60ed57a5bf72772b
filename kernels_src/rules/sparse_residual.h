// What is left of the target, max(w p - tau q, 0), where q is a `DraftList`.
//
// Outside the list it is just w p. So its total needs no pass over the row, and the pass that
// opened the node has already drawn one of the unlisted tokens.
#pragma once

#include "rules/draft_list.h"

namespace specdec {

// `p_of(entry)` is the target's probability of a listed token.
template <class Lanes, class Probability>
class SparseResidual {
 public:
  static constexpr int kUnlisted = -2;

  // The listed tokens of `without` are left out.
  SPECDEC_INLINE SparseResidual(const DraftList& list, Probability p_of, float w, float tau,
                                const Siblings& without)
      : list_(list),
        p_of_(p_of),
        w_(w),
        taken_(tau * reciprocal(list.total())),
        without_(without) {}

  SPECDEC_INLINE float mass() const {
    float left = 0.f, listed = 0.f;
    Lanes::each(list_.count(), [&](int i) { left += left_of(i), listed += p_of_(list_[i]); });
    return Lanes::total(left) + unlisted_mass(Lanes::total(listed));
  }

  // Returns a listed token, kUnlisted, or kNone if nothing is left.
  SPECDEC_INLINE int draw(const Noise& noise) const {
    const int count = list_.count();
    float listed = 0.f;
    Lanes::each(count, [&](int i) { listed += p_of_(list_[i]); });
    const float unlisted = unlisted_mass(Lanes::total(listed));
    const int won = Lanes::fastest(count + 1, [&](int i) {
      return (i == 0 ? unlisted : left_of(i - 1)) * noise.token_boost(i);
    });
    return won == kNone ? kNone : won == 0 ? kUnlisted : list_[won - 1].token;
  }

 private:
  SPECDEC_INLINE float left_of(int i) const {
    const float left = fmaxf(fmaf(w_, p_of_(list_[i]), -taken_ * list_[i].q), 0.f);
    return without_.hold(list_[i].token) ? 0.f : left;
  }

  // This difference cancels, but its error is only that of p itself, a few parts in 10^7 of all.
  SPECDEC_INLINE float unlisted_mass(float listed) const { return w_ * fmaxf(1.f - listed, 0.f); }

  const DraftList& list_;
  const Probability p_of_;
  const float w_, taken_;
  const Siblings without_;
};

}  // namespace specdec
