// The variants of the verification kernel, and which one a call needs.
//
// Code that a call cannot need costs it registers and time, even when it is branched around. So
// kernel.cu is compiled once for each set of features and kind of tile. The general variant has all
// features and reads any row. All variants give the same bits.
#pragma once

#include "cuda/tiles/packing.h"
#include "ops/verify/args.h"

namespace specdec::cuda {

// Mirrored by specdec_jit/_modules.py.
enum Feature {
  kFixedDrafts = 1,
  kSampledDrafts = 2,
  kChains = 4,
  kTrees = 8,
  kUsesFilters = 16,
  kBlockRule = 32,
  kEveryRule = 64,       // with neither of these two, the rule is the token or match rule
  kChildren = 128,       // it draws children instead of verifying
  kUsesEdits = 256,      // penalties, biases or a minimum length
  kLogprobs = 512,       // it describes the emitted tokens' rows instead of verifying
  kSparseDrafts = 1024,  // sampled drafts whose q is a list
  kProposes = 2048,      // see ops/propose
};

template <int kFeatures>
struct Traits {
  static constexpr bool kTakesFixed = kFeatures & kFixedDrafts,
                        kTakesQ = kFeatures & kSampledDrafts,
                        kTakesLists = kFeatures & kSparseDrafts;
  static constexpr bool kTakesChains = kFeatures & kChains, kTakesTrees = kFeatures & kTrees;
  static constexpr bool kFilters = kFeatures & kUsesFilters, kAnyRule = kFeatures & kEveryRule;
  static constexpr bool kDrawsChildren = kFeatures & kChildren, kEdits = kFeatures & kUsesEdits;
  static constexpr bool kDescribes = kFeatures & kLogprobs, kProposes = kFeatures & cuda::kProposes;
  static constexpr bool kSurveys = kDescribes || kProposes;  // and never draws from a row
  static constexpr bool kTakesNotes = kEdits && !kSurveys;
  static constexpr Rule kRule = kFeatures & kBlockRule ? Rule::kBlock : Rule::kToken;

  // Whether a pass may leave out the tokens of some siblings. Only then do commands carry them.
  static constexpr bool kSkipsSiblings = kDrawsChildren || (kTakesTrees && kTakesQ);
};

inline int features_of(const VerifyArgs& args) {
  if (args.children) return kChildren;
  const bool is_sampled = args.has_q(), is_tree = args.parents.data;
  const int drafts = (args.has_lists() ? kSparseDrafts
                      : is_sampled     ? kSampledDrafts
                                       : kFixedDrafts) |
                     (is_tree ? kTrees : kChains);
  const bool is_rare = is_sampled ? is_tree : explores(args.rule);
  // Edits would double the variants. So they come with filters, and only chains have their own.
  if (args.has_edits && (is_rare || is_tree)) {
    return kFixedDrafts | kSampledDrafts | kSparseDrafts | kChains | kTrees | kUsesFilters |
           kEveryRule | kUsesEdits;
  }
  if (is_rare) return drafts | kUsesFilters | kEveryRule;
  // Only the same variants take notes, without which a chain's rows would be read twice.
  const bool edits = args.has_edits || (args.notes.data && !is_tree);
  const bool is_block = is_sampled && args.rule == Rule::kBlock;
  const bool filters = args.has_filters || edits || (is_block && args.has_lists());
  return drafts | (filters ? kUsesFilters : 0) | (edits ? kUsesEdits : 0) |
         (is_block ? kBlockRule : 0);
}

inline Packing packing_of(const VerifyArgs& args) {
  const Rows &p = args.target, &q = args.draft.first.data ? args.draft : p;
  const bool ragged = is_ragged(p.first, p.request_stride | p.row_stride) ||
                      is_ragged(q.first, q.request_stride | q.row_stride);
  const Packing packing = packing_of(p.first, ragged);
  const bool alike = packing_of(q.first, ragged) == packing && !args.vocabulary_map.data;
  return alike ? packing : Packing::kNone;
}

// A variant's number is its features times this, plus its packing. 0 asks for the general one.
constexpr int kPackings = 8;

inline int variant_of(const VerifyArgs& args) {
  if (args.takes_general_kernel) return 0;
  return features_of(args) * kPackings + int(packing_of(args));
}

// The one for the second launch of a call with `logprobs`. Its entropy is that of the typical rule.
inline int describing_variant_of(const VerifyArgs& args) {
  constexpr int kFeatures =
      kFixedDrafts | kChains | kTrees | kUsesFilters | kEveryRule | kUsesEdits | kLogprobs;
  const Rows& p = args.target;
  return kFeatures * kPackings +
         int(packing_of(p.first, is_ragged(p.first, p.request_stride | p.row_stride)));
}

}  // namespace specdec::cuda
