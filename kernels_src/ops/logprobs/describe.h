// Describes the row that gave one emitted token, once the verification has ended.
#pragma once

#include "ops/verify/args.h"
#include "rules/filters/likeliest.h"

namespace specdec {

// An emitted token, the node whose row gave it, and its place in the outputs.
struct Emitted {
  int token, node;
  int64_t row;
  int column;
};

template <class Lanes>
SPECDEC_INLINE void describe_nothing(const LogprobArgs& out, const Emitted& at, float value) {
  Lanes::each(1, [&](int) {
    out.logprobs.put(at.row, at.column, value), out.entropy.put(at.row, at.column, value);
    out.ranks.put(at.row, at.column, 0, 0);
  });
  Lanes::each(out.top, [&](int i) {
    out.top_ids.put(at.row, at.column, i, kNone);
    out.top_logprobs.put(at.row, at.column, i, -INFINITY);
  });
}

// An engine's layout overloads these two for its own arguments.

// The token is negative if there is none to describe at that depth.
SPECDEC_INLINE Emitted emitted_at(const VerifyArgs& args, int64_t request, int depth) {
  const int node = args.out_nodes.data ? *args.out_nodes.at(request, depth) : depth;
  return {*args.out_tokens.at(request, depth), node, request, depth};
}

// Comes last for every depth, and writes what a `RowDescriber` has not.
template <class Lanes>
SPECDEC_INLINE void complete_description(const VerifyArgs& args, const Emitted& emitted) {
  if (emitted.token < 0) describe_nothing<Lanes>(args.logprobs, emitted, 0.f);
}

// `Passes` provides what the filters and `find_likeliest` need.
template <class Passes>
class RowDescriber {
 public:
  SPECDEC_INLINE RowDescriber(const Batch& batch, const LogprobArgs& out, const Request& request,
                              Passes& passes, const Emitted& emitted)
      : batch_(batch), out_(out), request_(request), passes_(passes), emitted_(emitted) {}

  SPECDEC_INLINE void write() {
    if (request_.span.rows == 0) return describe_nothing<Lanes>(out_, emitted_, NAN);
    const auto row_stats = [&] { return stats(); };
    const Reduction whole = read_mended(passes_, row_stats, row_.mending);
    const float logit = stats().p.logit(emitted_.token);
    if (!is_finite(whole.max)) return describe_nothing<Lanes>(out_, emitted_, NAN);
    row_.p_max = whole.max, row_.p_mass = whole.mass;
    passes_.keep_stripe_stats(stats(), whole.max);

    Cut cut = cut_that_keeps(logit);
    float entropy = 0.f;
    // One call serves both sums, so that a kernel holds the pass once.
    SPECDEC_NO_UNROLL
    for (int turn = cut.mass > 0.f; turn < 1 + (out_.entropy.data != nullptr); ++turn) {
      const float sum = sum_over(cut, turn == 1);
      if (turn == 0) cut.mass = sum;
      if (turn == 1) entropy = sum * kLn2;
    }
    const Tally tally = find_likeliest(passes_, row_stats, row_, out_.top, cut.cutoff, logit);

    const float scale = stats().p.scale, log_mass = logf(cut.mass);
    const auto logprob = [&](float own) { return (own - row_.p_max) * scale * kLn2 - log_mass; };
    const int64_t row = emitted_.row;
    const int column = emitted_.column;
    Lanes::each(out_.top, [&](int i) {
      const Candidate listed =
          i < tally.listed ? passes_.shortlist().best[i] : Candidate{kNone, -INFINITY};
      out_.top_ids.put(row, column, i, listed.token);
      out_.top_logprobs.put(row, column, i, logprob(listed.logit));
    });
    Lanes::each(1, [&](int) {
      out_.logprobs.put(row, column, logprob(logit)), out_.entropy.put(row, column, entropy);
      out_.ranks.put(row, column, 0, tally.counted);
    });
  }

 private:
  using Lanes = typename Passes::Lanes;

  // A greedy request's log-probabilities are those at temperature 1, and without filters.
  SPECDEC_INLINE Pass stats() const {
    const int64_t row = request_.span.first_row + emitted_.node;
    const bool is_raw = out_.of == LogprobsOf::kRaw;
    Pass pass{};
    pass.kind = Pass::kRowStats;
    pass.p.row = Passes::as_compiled(batch_.target.at(request_.index, row));
    pass.p.allowed = reinterpret_cast<const uint32_t*>(batch_.allowed.at(request_.index, row).data);
    pass.p.scale = is_raw || request_.scale == 0.f ? kLog2E : request_.scale;
    pass.p.mending = row_.mending;
    if (!is_raw && passes_.edits().any())
      pass.p.edits = &passes_.edits(), pass.p.node = emitted_.node;
    return pass;
  }

  // The verification need not find the exact cut, so at its very edge rounding can make the two
  // disagree. The emitted token then counts as kept.
  SPECDEC_INLINE Cut cut_that_keeps(float logit) {
    const Filters& filters = request_.filters;
    if (out_.of != LogprobsOf::kSampled || request_.scale == 0.f || !filters.any())
      return {Cutoff::at(-INFINITY), row_.p_mass};
    const auto row_stats = [&] { return stats(); };
    const FilterBounds<Passes> bounds(passes_, filters, row_, request_.scale, stats().p.row.size);
    const Cut cut = RadixSelect(passes_, row_stats, bounds).find();
    if (cut.cutoff.keeps(emitted_.token, logit)) return cut;
    return {{logit, filters.splits_ties() ? emitted_.token : Cutoff::kAllTies}, 0.f};
  }

  // The weight of the tokens that stay or, once that is known, their entropy in bits.
  SPECDEC_INLINE float sum_over(const Cut& cut, bool entropy) {
    Pass pass = stats();
    pass.kind = Pass::kResidual, pass.cutoff = cut.cutoff, pass.has_stripe_stats = true;
    pass.p.max = row_.p_max, pass.p.factor = pass.q.scale = 1.f;
    if (entropy) pass.p.factor = reciprocal(cut.mass), pass.entropy = true;
    passes_.start(pass);
    return passes_.finish(pass).p.mass;
  }

  const Batch& batch_;
  const LogprobArgs& out_;
  const Request& request_;
  Passes& passes_;
  const Emitted emitted_;
  OpenedNode row_{};
};

}  // namespace specdec
