// Teaches a tuner, in two launches after a verification: one describes the target's rows, and one
// compares them with the drafter's lists.
#pragma once

#include <cstddef>

#include "ops/logprobs/describe.h"

namespace specdec {

// An engine's layout overloads this. Returns the bytes from one `Emitted::row` to the next.
inline int64_t prepare_lessons(VerifyArgs& args) {
  if (!args.slots.data) args.requests = lesser(args.requests, args.tuner.slots);
  return args.nodes * sizeof(DescribedRow);
}

// The arguments of those launches. A few requests teach as much as many, so only some of a large
// batch take part. Their spacing is odd, as requests of two kinds may alternate.
template <class Args>
Args lessons_of(Args args) {
  constexpr int kMostRequests = 64;
  constexpr int64_t kStep = sizeof(DescribedRow);
  const int64_t stride = prepare_lessons(args);
  const int spacing = int((args.requests + kMostRequests - 1) / kMostRequests) | 1;
  const auto at = [&](size_t offset) { return reinterpret_cast<char*>(args.described) + offset; };
  args.requests = (args.requests + spacing - 1) / spacing;
  args.logprobs = {true,
                   LogprobsOf::kSampled,
                   DescribedRow::kLength,
                   {at(offsetof(DescribedRow, logprob)), stride, kStep},
                   {},
                   {{at(offsetof(DescribedRow, rank)), stride}, kStep},
                   {{at(offsetof(DescribedRow, ids)), stride, sizeof(int)}, kStep},
                   {at(offsetof(DescribedRow, logprobs)), stride, kStep, sizeof(float)},
                   spacing - 1};
  args.notes = {};
  return args;
}

// A task (see cuda/runtime/for_each_item.cuh). An item is a draft of one of those requests.
template <class Args>
struct Learning {
  Args args;

  int64_t items() const { return args.requests * (args.nodes - 1); }

  template <class Lanes>
  SPECDEC_INLINE void apply(int64_t item) const {
    const int node = uint32_t(item) % (args.nodes - 1);
    NodeTuning& tuning = args.tuner.tunings[node];
    learn<Lanes>(args.logprobs.request_of(uint32_t(item) / (args.nodes - 1)), node, tuning);
    bool is_last = false;
    Lanes::each(1, [&](int) { is_last = Lanes::add(tuning.finished, 1) + 1 == args.requests; });
    if (Lanes::any(is_last)) choose_scale<Lanes>(tuning);
  }

 private:
  static constexpr float kOneDraft = 1 << 20;  // in `NodeTuning::fresh`

  // A draft's weight halves after this many further ones.
  static constexpr float kHalfLife = 192.f;

  // What each step away from a scale of 1 has to gain, in drafts. It decides among the first few.
  static constexpr float kCaution = 0.03f;

  // A node counts only if the drafts before it have stood.
  template <class Lanes>
  SPECDEC_INLINE void learn(int64_t request, int node, NodeTuning& tuning) const {
    const Span span = span_of(args, request);
    const Emitted emitted = emitted_at(args, request, node);
    const int64_t slot = args.tuner_slots.data ? args.tuner_slots.get(request, 0) : span.slot;
    NotedList* list = args.tuner.list_at(slot, node);
    if (!list || node + 1 >= span.rows) return;
    const int count = lesser(list->count, NotedList::kLength);
    Lanes::store(list->count, 0);
    if (count <= 0 || emitted.token < 0) return;

    const int* ids =
        reinterpret_cast<const int*>(args.logprobs.top_ids.at(emitted.row, emitted.column).data);
    const float* logprobs = args.logprobs.top_logprobs.at(emitted.row, emitted.column, 0);
    Lanes::each(count, [&](int i) {
      float logprob = -INFINITY;
      for (int j = 0; j < DescribedRow::kLength; ++j)
        logprob = fmaxf(logprob, ids[j] == list->entries[i].token ? logprobs[j] : -INFINITY);
      list->entries[i].p = power_of_two(logprob * kLog2E);
    });
    Lanes::each(kScales, [&](int number) {
      const float chance = chance_of(*list, count, sharpness_of(scale_number(number)));
      Lanes::add(tuning.fresh[number], int(fminf(chance, 1.f) * kOneDraft));
      if (number == 0) Lanes::add(tuning.lessons, 1);
    });
  }

  // That a draft stands. The conventions of the filters differ too little to matter here.
  SPECDEC_INLINE static float chance_of(const NotedList& list, int count, float sharpness) {
    const auto weight_of = [&](int i) { return power_of_two(list.log_weights[i] * sharpness); };
    float mass = 0.f, kept_mass = 0.f, chance = 0.f;
    for (int i = 0; i < count; ++i) mass += weight_of(i);
    int kept = 0;
    for (int i = 0; i < count; ++i) {
      const float own = weight_of(i);
      if (i == 0 || (kept_mass < list.top_p * mass && own >= list.min_p)) kept_mass += own, ++kept;
    }
    const float factor = reciprocal(kept_mass);
    for (int i = 0; i < kept; ++i) chance += fminf(list.entries[i].p, weight_of(i) * factor);
    return chance;
  }

  template <class Lanes>
  SPECDEC_INLINE static void choose_scale(NodeTuning& tuning) {
    int lessons = 0;
    Lanes::each(1, [&](int) { lessons = Lanes::exchange(tuning.lessons, 0), tuning.finished = 0; });
    if ((lessons = Lanes::most(lessons)) == 0) return;
    const float kept = power_of_two(-float(lessons) * (1 / kHalfLife));
    const int best = Lanes::fastest(kScales, [&](int number) {
      const float fresh = float(Lanes::exchange(tuning.fresh[number], 0)) * (1 / kOneDraft);
      const float standing = tuning.standing[number] = tuning.standing[number] * kept + fresh;
      return 1.f + standing - kCaution * fabsf(float(number - kScaleOne));
    });
    Lanes::store(tuning.scale, scale_number(best));
  }
};

}  // namespace specdec
