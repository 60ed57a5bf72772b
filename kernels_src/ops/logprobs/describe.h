// Describes the row that gave one emitted token, once the verification has ended.
#pragma once

#include "ops/verify/args.h"
#include "rules/filters/radix_select.h"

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

// An engine's layout overloads these three for its own arguments.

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

inline const VerifyArgs& as_described(const VerifyArgs& args) { return args; }

// `Passes` provides, besides what the filters need:
//   likeliest(pass, survey)  a `kTop` pass. Returns how many tokens it counted, and then
//   each_likeliest(action)   calls action(i, candidate) for the first `survey.listed`, best first.
//                            Where the row has fewer, the token is kNone and the logit is -inf.
template <class Passes>
class RowDescriber {
 public:
  SPECDEC_INLINE RowDescriber(const Batch& batch, const LogprobArgs& out, const Request& request,
                              Passes& passes, const Emitted& emitted)
      : batch_(batch), out_(out), request_(request), passes_(passes), emitted_(emitted) {}

  SPECDEC_INLINE void write() {
    if (request_.span.rows == 0) return describe_nothing<Lanes>(out_, emitted_, NAN);
    const Pass pass = stats();
    passes_.start(pass);
    const float logit = pass.p.logit(emitted_.token);
    const Reduction whole = passes_.finish(pass).p;
    if (!is_finite(whole.max)) return describe_nothing<Lanes>(out_, emitted_, NAN);
    row_.p_max = whole.max, row_.p_mass = whole.mass;
    passes_.keep_stripe_stats(pass, whole.max);

    Cut cut = cut_that_keeps(logit);
    float entropy = 0.f;
    // One call serves both sums, so that a kernel holds the pass once.
    SPECDEC_NO_UNROLL
    for (int turn = cut.mass > 0.f; turn < 1 + (out_.entropy.data != nullptr); ++turn) {
      const float sum = sum_over(cut, turn == 1);
      if (turn == 0) cut.mass = sum;
      if (turn == 1) entropy = sum * kLn2;
    }
    const int rank = survey(cut.cutoff, logit);

    const float scale = pass.p.scale, log_mass = logf(cut.mass);
    const auto logprob = [&](float own) { return (own - row_.p_max) * scale * kLn2 - log_mass; };
    const int64_t row = emitted_.row;
    const int column = emitted_.column;
    passes_.each_likeliest([&](int i, Candidate listed) {
      out_.top_ids.put(row, column, i, listed.token);
      out_.top_logprobs.put(row, column, i, logprob(listed.logit));
    });
    Lanes::each(1, [&](int) {
      out_.logprobs.put(row, column, logprob(logit)), out_.entropy.put(row, column, entropy);
      out_.ranks.put(row, column, 0, rank);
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
    if (!is_raw && passes_.edits().any())
      pass.p.edits = &passes_.edits(), pass.p.node = emitted_.node;
    return pass;
  }

  SPECDEC_INLINE Pass pass_from(Cutoff cutoff, Pass::Kind kind) const {
    Pass pass = stats();
    pass.kind = kind, pass.cutoff = cutoff, pass.has_stripe_stats = true;
    pass.p.max = row_.p_max, pass.p.factor = pass.q.scale = 1.f;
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
    Pass pass = pass_from(cut.cutoff, Pass::kResidual);
    if (entropy) pass.p.factor = reciprocal(cut.mass), pass.entropy = true;
    passes_.start(pass);
    return passes_.finish(pass).p.mass;
  }

  // Finds the likeliest tokens, and returns the rank of the emitted one. Only the stripes that
  // reach up to either are read.
  SPECDEC_INLINE int survey(Cutoff cutoff, float logit) {
    const Survey wanted{out_.top, bound_on_last_listed(), logit};
    const float least = fmaxf(fminf(wanted.least_listed, logit), -FLT_MAX);
    if (least > cutoff.logit) cutoff = Cutoff::at(least);
    return passes_.likeliest(pass_from(cutoff, Pass::kTop), wanted);
  }

  // A logit that `top` tokens are known to reach, found by bisecting the first bits of its key.
  SPECDEC_INLINE float bound_on_last_listed() const {
    if (out_.top == 0) return INFINITY;
    const Keys keys(Dtype::kFloat32);
    uint32_t bound = 0;
    const auto logit_at = [&](uint32_t key) { return keys.value(int(key ^ 1u << 31)); };
    SPECDEC_NO_UNROLL
    for (uint32_t bit = 1u << 31; bit >= 1 << 16; bit /= 2) {
      const float logit = logit_at(bound | bit);
      const int known = passes_.sum_stripes(
          [&](const StripeStats& s) { return (s.max >= logit) + (s.second >= logit); });
      if (known >= out_.top) bound |= bit;
    }
    return fmaxf(logit_at(bound), -FLT_MAX);  // the lowest keys are NaN
  }

  const Batch& batch_;
  const LogprobArgs& out_;
  const Request& request_;
  Passes& passes_;
  const Emitted emitted_;
  OpenedNode row_{};
};

}  // namespace specdec
