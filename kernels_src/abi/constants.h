// The limits, sizes and enums that both C++ and Python use.
//
// specdec_jit/_launch/abi.py reads the files of this folder. It understands enums, and `constexpr`
// ints and arrays of ints whose expressions are also valid Python.
#pragma once

#include <cstdint>

namespace specdec {

constexpr int kMaxVocabulary = 1 << 22;
constexpr int kMaxNodes = 1024;
constexpr int kMaxStopTokens = 1024;  // of a request
constexpr int kMaxBiases = 4096;      // of a request
constexpr int kLongestList = 256;     // of a sparse q

// With up to 16 blocks each, this many rows or requests fit in one grid.
constexpr int kMaxRequests = 1 << 26;

// core/row.h describes how a row is divided into these.
constexpr int kTileSize = 1024;
constexpr int kStripes = 128;

// Python allocates the memory for these.
constexpr int kNodeBytes = 56;                          // a `Node`
constexpr int kNoteBytes = 16;                          // a stripe's entry in `Batch::notes`
constexpr int kTileHistoryBytes = 6 * kTileSize + 128;  // a `TileHistory`
constexpr int kShardBestBytes = 16;                     // a `ShardBest`
constexpr int kNodeTuningBytes = 268;                   // a `NodeTuning`
constexpr int kNotedListBytes = 524;                    // a `NotedList`
constexpr int kDescribedRowBytes = 268;                 // a `DescribedRow`

// specdec_jit.Status and specdec_jit.Finish describe these two.
enum Status : int {
  kBadTarget = 1,
  kBadDraft = 2,
  kBadToken = 4,
  kBadSetting = 8,
  kBadLayout = 16,
  kBadTree = 32,
};

enum Finish : int { kGoesOn, kStopToken, kOutOfBudget };

// Whose order of edits and filters, and whose handling of ties, a call follows.
enum class Convention : uint8_t { kTransformers, kVllm, kSglang };

// How a node's children were chosen, which cannot be seen from their tokens.
enum class Drafting : uint8_t {
  kFixed,               // in any way that ignores the verifier's randomness; q is not used
  kWithReplacement,     // drawn from q one by one
  kWithoutReplacement,  // the same, but never a token twice
  kMixed,               // all but the first are fixed, and the first is drawn from the rest of q
};

enum class Rule : uint8_t {
  kToken,    // each sampled child is decided on the spot
  kBlock,    // its chance is carried into its subtree as a weight, and leaves are decided first
  kTypical,  // lossy, for fixed drafts: the longest path of tokens that are likely enough
  kLongest,  // the match rule, trying every sibling that holds the same token
};

// The distribution that a `Logprobs` describes.
enum class LogprobsOf : uint8_t {
  kRaw,      // after the bitmask alone
  kScaled,   // also after the edits and the temperature
  kSampled,  // also after the filters
};

// Programmatic dependent launch.
enum class Pdl {
  kOff,
  kStartAndReleaseEarly,  // the next kernel, too, may start before this one has written its outputs
  kStartEarly,            // while the kernel before finishes
};

}  // namespace specdec
