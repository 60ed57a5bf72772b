// The sizes of a draft head's small copy and scratch memory, which ops/head/args.h describes.
#pragma once

namespace specdec::head {

constexpr int kMaxHiddenSize = 24576;  // A row of floats has to fit in a block's shared memory.
constexpr int kLeastRescored = 64;

// The small copy is padded to multiples of these.
constexpr int kTileTokens = 64;
constexpr int kStepColumns = 128;

constexpr int kSpanBytes = 16;
constexpr int kLargestSlab = 128;
constexpr int kDirections = 2;
constexpr int kFindingBytes = 12;

}  // namespace specdec::head
