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
      : args_(args), request_(request), row_(row), node_(node), best_(best), scratch_(scratch) {}

  SPECDEC_INLINE bool is_greedy() const { return request_.scale == 0.f; }

  // Otherwise the row gets no drafts, and an empty list.
  SPECDEC_INLINE bool can_draft() const {
    return !request_.status && node_ < (args_.parents.data ? args_.nodes : kMaxNodes) &&
           has_place();
  }

  SPECDEC_INLINE float weight_of(int i) const {
    return weight(best_[i].logit, row_stats_.p_max, request_.scale);
  }

  SPECDEC_INLINE void write_drafts() {
    if (!is_greedy() && count_ > 0) filter_list();
    write_list();
    draw_drafts();
  }

  const ProposeArgs& args_;
  const Request& request_;
  const int row_;
  const int64_t node_;

  Candidate* const best_;   // by falling logit, and then by rising id
  int count_ = 0;           // of those that are still in
  OpenedNode row_stats_{};  // the whole row's largest logit and its mass
  bool is_cut_ = false;     // the filters have been applied to the row

 private:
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
    return min_p > 0.f ? row_stats_.p_max + log2f(min_p) / request_.scale : -INFINITY;
  }

  // Leaves the tokens of q, and their masses.
  SPECDEC_INLINE void filter_list() {
    const Filters filters = is_cut_ ? Filters{0, 1.f, 0.f} : request_.filters;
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
    Lanes::scan(
        count_, [&](int i) { return Amount::mass_of(weight_of(i)); },
        [&](int i, int64_t mass) { through[i] = mass; });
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

  SPECDEC_INLINE void draw_drafts() const {
    const Drafting drafting = is_greedy() ? Drafting::kFixed : args_.drafting;
    SPECDEC_NO_UNROLL
    for (int turn = 0; turn < args_.children; ++turn) {
      const Child child(drafting, turn, args_.children);
      int entry = turn < count_ ? turn : kNone;
      if (!child.is_fixed && count_ > 0)
        entry = race_list<Lanes>(best_, scratch_.q, count_, child.noise(request_, node_),
                                 scratch_.sums);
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
    // A greedy request's drafts are fixed, so its caller may edit them at will.
    Lanes::each(has_place(), [&](int) {
      args_.drawn.put_header(owner(), place(), {is_greedy() ? 0 : args_.children, drafting});
    });
  }

  ProposerScratch& scratch_;
};

}  // namespace specdec
