// What a variant of abi/variants.h can do, and which one a call needs.
#pragma once

#include "cuda/tiles/packing.h"
#include "ops/verify/args.h"

namespace specdec::cuda {

template <int kFeatures>
struct Traits {
  static constexpr bool kTakesFixed = kFeatures & kFixedDrafts,
                        kTakesQ = kFeatures & kSampledDrafts,
                        kTakesLists = kFeatures & kSparseDrafts;
  static constexpr bool kTakesChains = kFeatures & kChains, kTakesTrees = kFeatures & kTrees;
  static constexpr bool kFilters = kFeatures & kUsesFilters, kAnyRule = kFeatures & kEveryRule;
  static constexpr bool kDrawsChildren = kFeatures & kChildren, kEdits = kFeatures & kUsesEdits;
  static constexpr bool kDescribes = kFeatures & kLogprobs, kProposes = kFeatures & cuda::kProposes;
  static constexpr bool kTakesMarks = kFeatures & kMarks;
  static constexpr bool kSurveys = kDescribes || kProposes;  // and never draws from a row
  static constexpr bool kTakesNotes = kEdits && !kSurveys;
  static constexpr Rule kRule = kFeatures & kBlockRule ? Rule::kBlock : Rule::kToken;

  // Whether a pass may leave out the tokens of some siblings. Only then do commands carry them.
  static constexpr bool kSkipsSiblings = kDrawsChildren || (kTakesTrees && kTakesQ);

  // Whether it has the short way of crew.cuh for greedy requests.
  static constexpr bool kSplitsArgmax = (kFeatures & ~kUsesFilters) == (kChains | kFixedDrafts);
};

inline int features_needed_by(const VerifyArgs& args) {
  const bool is_sampled = args.has_q(), is_tree = args.parents.data;
  const int drafts = args.has_lists() ? kSparseDrafts : is_sampled ? kSampledDrafts : kFixedDrafts;
  const bool is_block = is_sampled && args.rule == Rule::kBlock;
  const int rule = is_block && !is_tree              ? kBlockRule
                   : is_block || explores(args.rule) ? kEveryRule
                                                     : 0;
  // Only the variants with edits take notes, without which a chain's rows would be read twice.
  const bool edits = args.has_edits || (args.notes.data && !is_tree && rule != kEveryRule);
  return drafts | (is_tree ? kTrees : kChains) | rule | (args.has_filters ? kUsesFilters : 0) |
         (edits ? kUsesEdits : 0) | (args.has_marks ? kMarks : 0);
}

inline int features_of(const VerifyArgs& args) {
  if (args.children) return kChildren;
  const int needed = features_needed_by(args);
  const auto first_in = [=](const auto& sets) {
    for (int set : sets) {
      if ((set & (needed | kBlockRule)) == needed) return set;
    }
    return 0;
  };
  for (int set : {first_in(kExactChains), first_in(kEditedChains), first_in(kMatchedTrees),
                  first_in(kRareCalls), first_in(kMarkedCalls)}) {
    if (set) return set;
  }
  return kAnything;
}

inline Packing packing_of(const VerifyArgs& args) {
  const Rows &p = args.target, &q = args.draft.first.data ? args.draft : p;
  const bool ragged = is_ragged(p.first, p.request_stride | p.row_stride) ||
                      is_ragged(q.first, q.request_stride | q.row_stride);
  const Packing packing = packing_of(p.first, ragged);
  const bool alike = packing_of(q.first, ragged) == packing && !args.vocabulary_map.data;
  return alike ? packing : Packing::kAnyRow;
}

inline int variant_of(const VerifyArgs& args) {
  if (args.takes_general_kernel) return 0;
  return features_of(args) * kPackings + int(packing_of(args));
}

inline int describing_variant_of(const VerifyArgs& args) {
  const Rows& p = args.target;
  return kDescription * kPackings +
         int(packing_of(p.first, is_ragged(p.first, p.request_stride | p.row_stride)));
}

}  // namespace specdec::cuda
