// The memory of a `DraftTuner`, which finds the scale of the draft temperature for each node.
//
// A draft from q stands with probability sum(min(p, q)). `propose` notes its list of the drafter's
// likeliest tokens, and the verification lists the target's. From the two, learning.h works out
// that sum for the q of every scale, and not only for the one that was used.
#pragma once

#include "core/views.h"

namespace specdec {

// Scale 0 is the argmax. The others rise by fifths of an octave from 1/16 to 4.
constexpr int kScales = 32, kScaleOne = 21;
constexpr float kLargestScale = 1 << (kScales - 1 - kScaleOne) / 5;

SPECDEC_INLINE float scale_number(int number) {
  return number == 0 ? 0.f : power_of_two(0.2f * float(number - kScaleOne));
}

// What multiplies a difference of logits. Under the argmax only ties keep any weight.
SPECDEC_INLINE float sharpness_of(float scale) { return exact_reciprocal(fmaxf(scale, 0x1p-14f)); }

struct NodeTuning {
  float scale;
  float standing[kScales];  // how many of the recent drafts would have stood at each scale

  // Those of the launch under way. They are integers, so that their order does not matter.
  int fresh[kScales];
  int lessons, finished;
};

// The drafter's likeliest tokens for one slot and node, in order.
struct NotedList {
  static constexpr int kLength = 64;

  int count;  // 0 once it has been learnt from
  float top_p, min_p;
  float log_weights[kLength];  // in base 2, at the request's own temperature; the first is 0
  union {
    int token;
    float p;  // which learning puts in its place
  } entries[kLength];
};

// The outputs of a `RowDescriber`, for one row of the target.
struct DescribedRow {
  static constexpr int kLength = 32;

  int rank, token;  // vLLM's layout puts the emitted token before the list
  int ids[kLength];
  float logprob, logprobs[kLength];
};

static_assert(sizeof(NodeTuning) == kNodeTuningBytes && sizeof(NotedList) == kNotedListBytes &&
              sizeof(DescribedRow) == kDescribedRowBytes);

struct Tuner {
  NodeTuning* tunings;  // null for no tuner
  NotedList* lists;
  int64_t slots;
  int nodes;

  SPECDEC_INLINE float scale_at(int64_t node) const {
    return node < nodes ? tunings[node].scale : 1.f;
  }

  // Null for a slot or a node that it does not learn from.
  SPECDEC_INLINE NotedList* list_at(int64_t slot, int64_t node) const {
    return uint64_t(slot) < uint64_t(slots) && node < nodes ? lists + slot * nodes + node : nullptr;
  }
};

}  // namespace specdec
