// The variants of the kernels that read logits.
//
// Code that a call cannot need costs it registers and time, even when it is branched around. So a
// kernel is compiled once for each set of features below and each packing. A general variant has
// all features and reads any row. All variants give the same bits.
#pragma once

namespace specdec::cuda {

enum Feature {
  kFixedDrafts = 1,
  kSampledDrafts = 2,  // whose q is a whole row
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
  kMarks = 4096,         // drafts that may have been dropped, as rules/drawn.h describes
};

// The rows that a variant's tiles can read.
enum class Packing : int {
  kAnyRow,
  kBFloat16,
  kFloat16,
  kRaggedBFloat16,
  kRaggedFloat16,
  kFloat32,
};

// A variant's number is its features times this, plus its packing. 0 asks for the general one.
constexpr int kPackings = 8;

// A verification takes the first set in these five lists that can serve it, or else `kAnything`.
constexpr int kExactChains[] = {
    kChains | kFixedDrafts,
    kChains | kFixedDrafts | kUsesFilters,
    kChains | kSampledDrafts,
    kChains | kSampledDrafts | kUsesFilters,
    kChains | kSampledDrafts | kBlockRule,
    kChains | kSampledDrafts | kBlockRule | kUsesFilters,
    kChains | kSparseDrafts,
    kChains | kSparseDrafts | kUsesFilters,
    kChains | kSparseDrafts | kBlockRule | kUsesFilters,
};

// Edits would double the variants. So they come with filters, and only chains have their own.
constexpr int kEditedChains[] = {
    kChains | kUsesFilters | kUsesEdits | kFixedDrafts,
    kChains | kUsesFilters | kUsesEdits | kSampledDrafts,
    kChains | kUsesFilters | kUsesEdits | kSampledDrafts | kBlockRule,
    kChains | kUsesFilters | kUsesEdits | kSparseDrafts,
    kChains | kUsesFilters | kUsesEdits | kSparseDrafts | kBlockRule,
};

constexpr int kMatchedTrees[] = {
    kTrees | kFixedDrafts,
    kTrees | kFixedDrafts | kUsesFilters,
};

constexpr int kRareCalls[] = {
    kUsesFilters | kEveryRule | kChains | kFixedDrafts,
    kUsesFilters | kEveryRule | kTrees | kFixedDrafts,
    kUsesFilters | kEveryRule | kTrees | kSampledDrafts,
    kUsesFilters | kEveryRule | kTrees | kSparseDrafts,
};

constexpr int kMarkedCalls[] = {
    kMarks | kSparseDrafts | kUsesFilters | kChains,
    kMarks | kSparseDrafts | kUsesFilters | kChains | kBlockRule,
    kMarks | kSparseDrafts | kUsesFilters | kChains | kUsesEdits,
    kMarks | kSparseDrafts | kUsesFilters | kChains | kUsesEdits | kBlockRule,
    kMarks | kSparseDrafts | kUsesFilters | kTrees | kEveryRule,
};

constexpr int kEveryOption = kUsesFilters | kEveryRule | kUsesEdits;
constexpr int kAnyChain = kChains | kFixedDrafts | kSampledDrafts | kSparseDrafts | kEveryOption;
constexpr int kAnything = kAnyChain | kTrees | kMarks;

// The second launch of a call with a `Logprobs`. Its entropy is that of the typical rule.
constexpr int kDescription = kLogprobs | kChains | kTrees | kFixedDrafts | kEveryOption;

constexpr int kProposal = kProposes | kUsesFilters;
constexpr int kEditedProposal = kProposal | kUsesEdits;

}  // namespace specdec::cuda
