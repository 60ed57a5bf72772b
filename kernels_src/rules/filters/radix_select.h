// Finds the exact cut that top-k, top-p and min-p make in a row, by radix select.
//
// Each round is a histogram over a narrower range of logits. 16-bit logits take one or two rounds,
// and none takes more than a dozen. Where the cut falls between tied tokens, up to three more
// rounds over their ids find the last one that stays.
#pragma once

#include "rules/filters/bounds.h"

namespace specdec {

struct Cut {
  Cutoff cutoff;
  float mass;  // the total weight of the tokens that stay, or 0 if it is not known
};

// `Passes` provides, besides what bounds.h needs:
//   histogram(pass)  counts the tokens of a range of keys into bins
//   down_to(bin)     afterwards, the `Amount` in that bin and in all those of larger keys, with the
//                    bin's own `is_fine`
template <class Passes, class Stats>
class RadixSelect {
 public:
  // The backend has kept the stripes' statistics of the pass that `stats()` gives.
  SPECDEC_INLINE RadixSelect(Passes& passes, const Stats& stats, const FilterBounds<Passes>& bounds)
      : passes_(passes), stats_(stats), bounds_(bounds), keys_(stats().p.dtype()) {}

  SPECDEC_INLINE Cut find() {
    const Filters& filters = bounds_.filters;
    Cut cut{Cutoff::at(-INFINITY), bounds_.mass};
    if (filters.top_k > 0 || filters.top_p < 1.f) cut = select(filters, lowest_key(filters));
    const float least = bounds_.min_p_cut();
    return least > cut.cutoff.logit ? Cut{Cutoff::at(least), 0.f} : cut;
  }

  // The cut of top-k alone, where even a token whose weight is 0 counts.
  SPECDEC_INLINE Cutoff find_kth() { return select(bounds_.filters, keys_.of(-FLT_MAX)).cutoff; }

 private:
  using Lanes = typename Passes::Lanes;

  // The bin in which the goal is reached, or else the last one.
  struct Bin {
    bool reaches_goal;
    bool may_split;          // the goal may be reached before the bin's last token
    int high_key, low_key;   // equal if its tokens are known to have one key
    Amount before, through;  // all tokens above the bin, without and with the bin's own
  };

  // Goes down from the largest logit until the count reaches top_k, or min-p ends the row. Then it
  // goes down again, until the mass reaches top_p of what that left.
  SPECDEC_INLINE Cut select(const Filters& filters, int bottom) {
    const int top = keys_.of(bounds_.max);
    bool counting = filters.top_k > 0 || filters.min_p_is_first();
    Amount goal = counting ? count_goal(filters.top_k) : mass_goal(filters.top_p, bounds_.mass);
    set_range(top, greater(keys_.of(fminf(guess_cut(counting), bounds_.max)), bottom));
    Amount above{};
    for (int rounds = 0, has_histogram = false;;) {
      if (!has_histogram) count_range(), ++rounds;
      has_histogram = false;
      const Bin bin = find_bin(above, goal);
      if (!bin.reaches_goal && bin.low_key > bottom) {  // the guess was too high
        above = bin.through;
        set_range(bin.low_key - 1, bottom);
        continue;
      }
      if (bin.may_split && bin.high_key > bin.low_key) {
        above = bin.before;
        set_range(bin.high_key, bin.low_key);
        continue;
      }
      if (range_.of_ties) return {{cutoff_.logit, -bin.low_key}, bin.through.weight()};

      const float logit = keys_.value(bin.low_key);
      const bool splits_ties = bin.may_split && filters.splits_ties();
      const uint64_t tie_mass =
          splits_ties ? Amount::mass_of(weight(logit, bounds_.max, bounds_.scale)) : 0;
      if (counting && filters.top_p < 1.f) {
        counting = false;
        goal = goal_after_count(filters,
                                bin.through.mass - (bin.through.count - goal.count) * tie_mass);
        above = {};
        has_histogram = rounds == 1;  // the first histogram starts at the top, and can be reused
        if (!has_histogram) set_range(top, bin.low_key);
      } else if (splits_ties && (counting || bin.through.mass - tie_mass >= goal.mass)) {
        above = bin.before;
        select_among_ties(logit);
      } else {
        return {Cutoff::at(logit), bin.through.weight()};
      }
    }
  }

  SPECDEC_INLINE void count_range() const {
    Pass pass{stats_().p};
    pass.kind = Pass::kHistogram;
    pass.p.max = bounds_.max;
    pass.has_stripe_stats = true;
    pass.cutoff = cutoff_, pass.range = range_;
    passes_.histogram(pass);
  }

  SPECDEC_INLINE static Amount count_goal(int top_k) {
    return {~uint64_t(0), top_k > 0 ? top_k : ~0u, 0};
  }

  SPECDEC_INLINE static Amount mass_goal(float top_p, float mass) {
    return {greater<uint64_t>(Amount::mass_of(top_p * mass), 1), ~0u, 0};
  }

  // The goal of top-p, once top-k and min-p have left this mass.
  SPECDEC_INLINE Amount goal_after_count(const Filters& filters, uint64_t left) const {
    Amount goal =
        mass_goal(filters.top_p, filters.narrows_top_p() ? Amount{left}.weight() : bounds_.mass);
    goal.mass = lesser(goal.mass, left);
    return goal;
  }

  // Any guess leads to the same cut, and a good one leaves few tokens to count. For top-p, tokens
  // lighter than the guess cannot together make up the mass that it drops.
  SPECDEC_INLINE float guess_cut(bool counting) const {
    const float dropped = (1.f - bounds_.filters.top_p) * bounds_.mass;
    return counting ? bounds_.guess_kth() : bounds_.logit_of(dropped / stats_().p.row.size);
  }

  // The key of the lowest logit that can stay. A weight under FLT_MIN counts as 0.
  SPECDEC_INLINE int lowest_key(const Filters& filters) const {
    if (!filters.min_p_is_first()) return keys_.of(fmaxf(bounds_.logit_of(FLT_MIN), -FLT_MAX));
    const float least = fmaxf(bounds_.min_p_cut(), -FLT_MAX);
    const int key = keys_.of(least);
    return keys_.value(key) < least ? key + 1 : key;
  }

  SPECDEC_INLINE void set_range(int top, int low) {
    range_.top = top, range_.span = uint32_t(top) - uint32_t(low);
    range_.shift = bit_length(range_.span / KeyRange::kBins);
    if (!range_.of_ties) cutoff_ = Cutoff::at(keys_.value(low));
  }

  SPECDEC_INLINE void select_among_ties(float logit) {
    cutoff_ = Cutoff::at(logit);
    range_.of_ties = true;
    set_range(0, 1 - stats_().p.row.size);
  }

  // `above` is the amount of the tokens above the histogram's range.
  SPECDEC_INLINE Bin find_bin(const Amount& above, const Amount& goal) const {
    const int found = first_bin_to_reach(above, goal);
    const int bin = found < 0 ? KeyRange::kBins - 1 : found;
    const Amount through = above + passes_.down_to(bin);
    const Amount before = bin > 0 ? above + passes_.down_to(bin - 1) : above;
    const uint32_t start = uint32_t(bin) << range_.shift;
    const bool may_split =
        found >= 0 && through.count - before.count > 1 && through.count != goal.count;
    int high = range_.key_at(start);
    int low = range_.key_at(lesser(start + ((1u << range_.shift) - 1), range_.span));
    // Wider logits that came from bfloat16 often tie, and would take more rounds to show it.
    const int fine_bits = keys_.fine_bits(), fine = (1 << fine_bits) - 1;
    if (fine_bits > 0 && may_split && !range_.of_ties && range_.shift > 0 &&
        range_.shift <= fine_bits && !passes_.down_to(bin).is_fine)
      high = low = high >= 0 ? high & ~fine : low | fine;
    return {found >= 0, may_split, high, low, before, through};
  }

  // Searches groups of bins first, so that a warp needs two steps.
  SPECDEC_INLINE int first_bin_to_reach(const Amount& above, const Amount& goal) const {
    const auto reaches = [&](int bin) {
      const Amount sum = above + passes_.down_to(bin);
      return sum.count >= goal.count || sum.mass >= goal.mass;
    };
    constexpr int kGroup = KeyRange::kBins / kLanes;
    const int group =
        Lanes::first(0, kLanes, [&](int g) { return reaches(g * kGroup + kGroup - 1); });
    return group < 0 ? kNone : Lanes::first(group * kGroup, (group + 1) * kGroup, reaches);
  }

  Passes& passes_;
  const Stats& stats_;
  const FilterBounds<Passes>& bounds_;
  const Keys keys_;
  KeyRange range_{};
  Cutoff cutoff_{};
};

}  // namespace specdec
