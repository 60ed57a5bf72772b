// Finds the likeliest tokens of a whole row of draft logits, and drafts from them.
#pragma once

#include "ops/propose/drafter.h"
#include "rules/filters/likeliest.h"

namespace specdec {

// `Passes` provides what `find_likeliest` needs.
template <class Passes>
class Proposer : Drafter<typename Passes::Lanes> {
 public:
  SPECDEC_INLINE Proposer(const ProposeArgs& args, const Request& request, int row, int64_t node,
                          Passes& passes, ProposerScratch& scratch)
      : Base(args, request, row, node, passes.shortlist().best, scratch), passes_(passes) {}

  // Makes all the passes.
  SPECDEC_INLINE void read_row() {
    if (!this->can_draft()) return;
    const Reduction whole = read_mended(passes_, [&] { return stats(); }, row_stats_.mending);
    if (!is_finite(whole.max)) return;
    const Pass pass = stats();
    row_stats_.p_max = whole.max, row_stats_.p_mass = whole.mass;
    if (!pass.argmax) {
      passes_.keep_stripe_stats(pass, whole.max);
      return find_list();
    }
    Lanes::store(best_[0], {whole.token, whole.max});
    count_ = 1;
  }

  // On a GPU, only a team's first block has the list.
  SPECDEC_INLINE void write() {
    if (args_.target_ids.data)
      Lanes::each(count_, [&](int i) { best_[i].token = args_.target_ids.get(0, best_[i].token); });
    this->write_drafts(!this->needs_uncut_list());
  }

 private:
  using Lanes = typename Passes::Lanes;
  using Base = Drafter<Lanes>;
  using Base::args_, Base::request_, Base::row_, Base::node_, Base::is_greedy;
  using Base::best_, Base::count_, Base::row_stats_, Base::is_cut_;

  SPECDEC_INLINE Pass stats() const {
    Pass pass{};
    pass.kind = Pass::kRowStats;
    pass.argmax = is_greedy() && args_.children == 1;
    pass.p.row = Passes::as_compiled(args_.target.at(request_.index, row_));
    pass.p.allowed = reinterpret_cast<const uint32_t*>(args_.allowed.at(request_.index, row_).data);
    pass.p.scale = is_greedy() && !pass.argmax ? kLog2E : request_.scale;
    pass.p.vocabulary_map = args_.vocabulary_map, pass.p.mending = row_stats_.mending;
    if constexpr (Passes::kEdits) {
      if (passes_.edits().any())
        pass.p.edits = &passes_.edits(), pass.p.node = args_.last_known(node_);
    }
    return pass;
  }

  SPECDEC_INLINE FilterBounds<Passes> bounds() const {
    return {passes_, request_.filters, row_stats_, request_.scale, args_.target.first.size};
  }

  // Under any scale of a tuner. A grammar may have left most of the row at one value below this.
  SPECDEC_INLINE float lowest_with_weight() const {
    return row_stats_.p_max - 128 * kLargestScale * reciprocal(request_.scale);
  }

  // The filters are applied to the list if that holds all that they need to know. Otherwise their
  // exact cut is found first.
  SPECDEC_INLINE void find_list() {
    const Filters& filters = request_.filters;
    const bool has_filters = !is_greedy() && !this->needs_uncut_list();
    const int k = has_filters ? filters.top_k : 0;
    const bool needs_base = has_filters && filters.top_p < 1.f && filters.narrows_top_p();
    const auto first_pass = [&] { return stats(); };
    const FilterBounds<Passes> own = bounds();
    for (is_cut_ = needs_base && (k == 0 || k > kLongestList);; is_cut_ = true) {
      Cutoff within = Cutoff::at(has_filters && k == 0 ? own.min_p_cut() : -INFINITY);
      if (!is_greedy()) within.logit = fmaxf(within.logit, lowest_with_weight());
      int wanted = is_greedy() ? args_.children : args_.keep;
      if (is_cut_) {
        within = RadixSelect(passes_, first_pass, own).find().cutoff;
      } else if (k > 0 && (needs_base || k < wanted)) {
        wanted = k;
      }
      const Likeliest found =
          find_likeliest(passes_, first_pass, row_stats_, wanted, within, INFINITY);
      count_ = this->needs_uncut_list() ? lesser(found.listed, wanted) : found.listed;
      if (is_cut_ || k == 0 || found.has_all_ties || filters.splits_ties()) return;
    }
  }

  Passes& passes_;
};

}  // namespace specdec
