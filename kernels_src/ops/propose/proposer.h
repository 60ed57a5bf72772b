// One row of draft logits, from its likeliest tokens to its list and its drafts.
#pragma once

#include "ops/draft/children.h"
#include "ops/propose/args.h"
#include "ops/propose/list_race.h"
#include "rules/draft_list.h"
#include "rules/filters/likeliest.h"

namespace specdec {

struct ProposerScratch {
  uint64_t mass_through[Shortlist::kCapacity];
  float q[kLongestList];
  float sums[kStripes];
};

// `Passes` provides what `find_likeliest` needs.
template <class Passes>
class Proposer {
 public:
  SPECDEC_INLINE Proposer(const ProposeArgs& args, const Request& request, int row, int64_t node,
                          Passes& passes, ProposerScratch& scratch)
      : args_(args),
        request_(request),
        row_(row),
        node_(node),
        passes_(passes),
        scratch_(scratch) {}

  // Makes all the passes.
  SPECDEC_INLINE void read_row() {
    if (request_.status || node_ >= (args_.parents.data ? args_.nodes : kMaxNodes) || !has_place())
      return;
    const Reduction whole = read_mended(passes_, [&] { return stats(); }, opened_.mending);
    if (!is_finite(whole.max)) return;
    const Pass pass = stats();
    opened_.p_max = whole.max, opened_.p_mass = whole.mass;
    if (!pass.argmax) {
      passes_.keep_stripe_stats(pass, whole.max);
      return find_list();
    }
    Lanes::store(best()[0], {whole.token, whole.max});
    count_ = 1;
  }

  // On a GPU, only a team's first block has the list.
  SPECDEC_INLINE void write() {
    if (args_.target_ids.data)
      Lanes::each(count_,
                  [&](int i) { best()[i].token = args_.target_ids.get(0, best()[i].token); });
    if (!is_greedy() && count_ > 0) filter_list();
    write_list();
    draw_drafts();
  }

 private:
  using Lanes = typename Passes::Lanes;

  SPECDEC_INLINE bool is_greedy() const { return request_.scale == 0.f; }
  SPECDEC_INLINE Candidate* best() const { return passes_.shortlist().best; }

  // Whether the outputs have one for this row's list.
  SPECDEC_INLINE bool has_place() const {
    if (!args_.stores_by_slot) return true;
    return request_.span.rows > 0 && (!args_.stored_nodes || node_ < args_.stored_nodes);
  }

  SPECDEC_INLINE int64_t owner() const {
    return args_.stores_by_slot ? request_.span.slot : request_.index;
  }
  SPECDEC_INLINE int place() const { return args_.stored_nodes ? int(node_) : row_; }

  SPECDEC_INLINE Pass stats() const {
    Pass pass{};
    pass.kind = Pass::kRowStats;
    pass.argmax = is_greedy() && args_.children == 1;
    pass.p.row = Passes::as_compiled(args_.target.at(request_.index, row_));
    pass.p.allowed = reinterpret_cast<const uint32_t*>(args_.allowed.at(request_.index, row_).data);
    pass.p.scale = is_greedy() && !pass.argmax ? kLog2E : request_.scale;
    pass.p.vocabulary_map = args_.vocabulary_map, pass.p.mending = opened_.mending;
    if constexpr (Passes::kEdits) {
      if (passes_.edits().any())
        pass.p.edits = &passes_.edits(), pass.p.node = args_.last_known(node_);
    }
    return pass;
  }

  SPECDEC_INLINE FilterBounds<Passes> bounds() const {
    return {passes_, request_.filters, opened_, request_.scale, args_.target.first.size};
  }

  // The filters are applied to the list if that holds all that they need to know. Otherwise their
  // exact cut is found first.
  SPECDEC_INLINE void find_list() {
    const Filters& filters = request_.filters;
    const int k = is_greedy() ? 0 : filters.top_k;
    const bool needs_base = !is_greedy() && filters.top_p < 1.f && filters.narrows_top_p();
    const auto row_stats = [&] { return stats(); };
    const FilterBounds<Passes> own = bounds();
    for (is_cut_ = needs_base && (k == 0 || k > kLongestList);; is_cut_ = true) {
      Cutoff within = Cutoff::at(is_greedy() || k > 0 ? -INFINITY : own.min_p_cut());
      int wanted = is_greedy() ? args_.children : args_.keep;
      if (is_cut_) {
        within = RadixSelect(passes_, row_stats, own).find().cutoff;
      } else if (k > 0 && (needs_base || k < wanted)) {
        wanted = k;
      }
      const Likeliest found = find_likeliest(passes_, row_stats, opened_, wanted, within, INFINITY);
      count_ = found.listed;
      if (is_cut_ || k == 0 || found.has_all_ties) return;
    }
  }

  // Leaves the tokens of q, and their masses.
  SPECDEC_INLINE void filter_list() {
    const Filters filters = is_cut_ ? Filters{0, 1.f, 0.f} : request_.filters;
    const float least = is_cut_ ? -INFINITY : bounds().min_p_cut();
    const auto end_at = [&](int begin, auto test) {
      if (const int found = Lanes::first(begin, count_, test); found != kNone) count_ = found;
    };
    const auto end_after = [&](int last) {
      end_at(last + 1,
             [&](int i) { return filters.splits_ties() | (best()[i].logit < best()[last].logit); });
    };
    if (filters.top_k > 0) end_after(filters.top_k - 1);
    if (filters.min_p_is_first()) end_at(0, [&](int i) { return best()[i].logit < least; });
    if (filters.top_p == 1.f || !filters.narrows_top_p()) count_ = lesser(count_, args_.keep);

    uint64_t* through = scratch_.mass_through;
    Lanes::scan(
        count_, [&](int i) { return Amount::mass_of(weight_of(i)); },
        [&](int i, int64_t mass) { through[i] = mass; });
    if (filters.top_p < 1.f) {
      const float base =
          filters.narrows_top_p() ? Amount{through[count_ - 1]}.weight() : opened_.p_mass;
      const uint64_t goal = Amount::mass_of(filters.top_p * base);
      const int last = Lanes::first(0, count_, [&](int i) { return through[i] >= goal; });
      if (last != kNone) end_after(last);
    }
    end_at(0, [&](int i) {
      return (i >= args_.keep) | (best()[i].logit < least) | (weight_of(i) == 0.f);
    });
  }

  SPECDEC_INLINE float weight_of(int i) const {
    return weight(best()[i].logit, opened_.p_max, request_.scale);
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
      args_.out_ids.put(owner(), place(), i, i < count ? best()[i].token : kNone);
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
        entry = race_list<Lanes>(best(), scratch_.q, count_, child.noise(request_, node_),
                                 scratch_.sums);
      if (entry != kNone && drafting != Drafting::kWithReplacement)
        Lanes::store(scratch_.q[entry], 0.f);
      Lanes::each(1, [&](int) {
        const int token = entry == kNone ? args_.no_token : best()[entry].token;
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

  const ProposeArgs& args_;
  const Request& request_;
  const int row_;
  const int64_t node_;
  Passes& passes_;
  ProposerScratch& scratch_;
  OpenedNode opened_{};
  int count_ = 0;        // of the shortlist's tokens that are still in
  bool is_cut_ = false;  // the filters have been applied to the row
};

}  // namespace specdec
