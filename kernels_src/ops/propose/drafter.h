// From a row's likeliest tokens to its list and its drafts.
#pragma once

#include "ops/draft/children.h"
#include "ops/propose/args.h"
#include "ops/propose/list_race.h"

namespace specdec {

struct ProposerScratch {
  uint64_t mass_through[Shortlist::kCapacity];
  float q[kLongestList];
  float sums[kStripes];
};

// A class that derives from this finds the tokens, and fills in the members that describe them.
template <class Lanes>
class Drafter {
 protected:
  SPECDEC_INLINE Drafter(const ProposeArgs& args, const Request& request, int row, int64_t node,
                         Candidate* best, ProposerScratch& scratch)
      : args_(args),
        request_(request),
        row_(row),
        node_(node),
        best_(best),
        is_invariant_(is_draft_invariant(args, request)),
        scratch_(scratch) {}

  SPECDEC_INLINE bool is_greedy() const { return request_.scale == 0.f; }

  // Otherwise the row gets no drafts, and an empty list.
  SPECDEC_INLINE bool can_draft() const {
    return !request_.status && node_ < (args_.parents.data ? args_.nodes : kMaxNodes) &&
           has_place();
  }

  // Whether the list has to go past the cut of the filters. A tuner moves that cut, and the target
  // makes its first draw without one.
  SPECDEC_INLINE bool needs_uncut_list() const { return args_.tuner.tunings || is_invariant_; }

  // Without `knows_row`, top-p is a share of the list.
  SPECDEC_INLINE void write_drafts(bool knows_row) {
    const int uncut = count_;
    scale_ = request_.scale;
    if (args_.tuner.tunings && can_draft()) tune();
    if (!is_greedy() && count_ > 0) filter_list(knows_row);
    const int guess = is_invariant_ ? guess_first_draw(uncut) : kNone;
    write_list();
    draw_drafts(guess);
  }

  const ProposeArgs& args_;
  const Request& request_;
  const int row_;
  const int64_t node_;

  Candidate* const best_;   // by falling logit, and then by rising id
  int count_ = 0;           // of those that are still in
  OpenedNode row_stats_{};  // the whole row's largest logit and its mass
  bool is_cut_ = false;     // the filters have been applied to the row

  const bool is_invariant_;

 private:
  SPECDEC_INLINE float weight_of(int i) const {
    return weight(best_[i].logit, best_[0].logit, scale_);
  }

  // Notes the list for the tuner to learn from, and applies its scale.
  SPECDEC_INLINE void tune() {
    const float scale = args_.tuner.scale_at(node_);
    if (NotedList* list = args_.tuner.list_at(request_.span.slot, node_)) {
      const Filters& filters = request_.filters;
      const int most = lesser(filters.top_k > 0 ? filters.top_k : args_.keep, args_.keep);
      const int count = is_greedy() ? 0 : lesser(lesser(count_, most), NotedList::kLength);
      Lanes::each(count, [&](int i) {
        list->entries[i].token = best_[i].token;
        list->log_weights[i] = (best_[i].logit - best_[0].logit) * scale_;
      });
      Lanes::each(1, [&](int) {
        list->count = count, list->top_p = filters.top_p, list->min_p = filters.min_p;
      });
    }
    scale_ = fmaxf(fminf(scale_ * sharpness_of(scale), FLT_MAX), FLT_MIN);
  }

  SPECDEC_INLINE Drafting drafting() const { return drafting_for(args_, request_, is_invariant_); }

  SPECDEC_INLINE Noise own_noise_of_target() const {
    return noise_of_target(request_, args_.offsets_precede_drafts ? 1 : node_);
  }

  // The target draws from its whole row, and takes a backup draw if the filters drop that token.
  // Returns the entry of the first draw, or kNone if it is dropped.
  SPECDEC_INLINE int guess_first_draw(int uncut) const {
    if (drafting() == Drafting::kFixed || count_ == 0) return kNone;
    Lanes::each(uncut, [&](int i) { scratch_.q[i] = weight_of(i); });
    const int entry =
        race_list<Lanes>(best_, scratch_.q, uncut, own_noise_of_target(), scratch_.sums);
    return entry < count_ ? entry : kNone;
  }

  // Whether the outputs have one for this row's list.
  SPECDEC_INLINE bool has_place() const {
    if (!args_.stores_by_slot) return true;
    return request_.span.rows > 0 && (!args_.stored_nodes || node_ < args_.stored_nodes);
  }

  SPECDEC_INLINE int64_t owner() const {
    return args_.stores_by_slot ? request_.span.slot : request_.index;
  }
  SPECDEC_INLINE int place() const { return args_.stored_nodes ? int(node_) : row_; }

  SPECDEC_INLINE float min_p_cut() const {
    const float min_p = request_.filters.min_p;
    return min_p > 0.f ? best_[0].logit + log2f(min_p) / scale_ : -INFINITY;
  }

  // Leaves the tokens of q, and their masses.
  SPECDEC_INLINE void filter_list(bool knows_row) {
    const auto mass_of = [&](int i) { return Amount::mass_of(weight_of(i)); };
    const Filters filters = is_cut_ ? Filters{0, 1.f, 0.f} : request_.filters;
    if (!knows_row && filters.top_p < 1.f && !filters.narrows_top_p())
      row_stats_.p_mass = Amount{uint64_t(Lanes::sum(count_, mass_of))}.weight();
    const float least = is_cut_ ? -INFINITY : min_p_cut();
    const auto end_at = [&](int begin, auto test) {
      if (const int found = Lanes::first(begin, count_, test); found != kNone) count_ = found;
    };
    const auto end_after = [&](int last) {
      end_at(last + 1,
             [&](int i) { return filters.splits_ties() | (best_[i].logit < best_[last].logit); });
    };
    if (filters.top_k > 0) end_after(filters.top_k - 1);
    if (filters.min_p_is_first()) end_at(0, [&](int i) { return best_[i].logit < least; });
    if (filters.top_p == 1.f || !filters.narrows_top_p()) count_ = lesser(count_, args_.keep);

    uint64_t* through = scratch_.mass_through;
    Lanes::scan(count_, mass_of, [&](int i, int64_t mass) { through[i] = mass; });
    if (filters.top_p < 1.f) {
      const float base =
          filters.narrows_top_p() ? Amount{through[count_ - 1]}.weight() : row_stats_.p_mass;
      const uint64_t goal = Amount::mass_of(filters.top_p * base);
      const int last = Lanes::first(0, count_, [&](int i) { return through[i] >= goal; });
      if (last != kNone) end_after(last);
    }
    end_at(0, [&](int i) {
      return (i >= args_.keep) | (best_[i].logit < least) | (weight_of(i) == 0.f);
    });
  }

  // A greedy request's q is certain of its first token.
  SPECDEC_INLINE void write_list() const {
    if (!has_place()) return;
    const int count = is_greedy() ? lesser(count_, 1) : count_;
    const bool is_weighed = !is_greedy() && count > 0;
    const float factor =
        is_weighed ? exact_reciprocal(Amount{scratch_.mass_through[count - 1]}.weight()) : 1.f;
    Lanes::each(args_.list_length, [&](int i) {
      const float q = i >= count ? 0.f : is_weighed ? weight_of(i) * factor : 1.f;
      scratch_.q[i] = q;
      args_.out_ids.put(owner(), place(), i, i < count ? best_[i].token : kNone);
      args_.out_probs.put(owner(), place(), i, q);
    });
  }

  SPECDEC_INLINE void draw_drafts(int guess) const {
    const Drafting drafting = this->drafting();
    SPECDEC_NO_UNROLL
    for (int turn = 0; turn < args_.children; ++turn) {
      const Child child(drafting, turn, args_.children);
      int entry = guess != kNone ? guess : turn < count_ ? turn : kNone;
      if (!child.is_fixed && count_ > 0 && guess == kNone) {
        const Noise noise =
            is_invariant_ ? own_noise_of_target().backup() : child.noise(request_, node_);
        entry = race_list<Lanes>(best_, scratch_.q, count_, noise, scratch_.sums);
      }
      if (entry != kNone && drafting != Drafting::kWithReplacement)
        Lanes::store(scratch_.q[entry], 0.f);
      Lanes::each(1, [&](int) {
        const int token = entry == kNone ? args_.no_token : best_[entry].token;
        args_.out_drafts.set(request_.index * args_.rows + row_, child.number, token);
        if (has_place()) args_.drawn.put_child(owner(), place(), child.number, token);
      });
    }
    if (node_ == 0 && has_place()) {
      args_.drawn.begin_step<Lanes>(owner(), args_.stored_nodes, args_.rows,
                                    [&](int row) { return args_.node_of(request_.index, row); });
    }
    // Drafts that are verified as fixed may be edited at will.
    Lanes::each(has_place(), [&](int) {
      args_.drawn.put_header(owner(), place(),
                             {is_greedy() || is_invariant_ ? 0 : args_.children, drafting});
    });
  }

  ProposerScratch& scratch_;
  float scale_;  // of q
};

}  // namespace specdec
