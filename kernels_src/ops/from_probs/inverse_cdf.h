// Draws from a row of probabilities by its running sum in id order, as peers' callers expect.
//
// The row is cut into parts, the coin chooses one, and that part is cut again. So the row is read
// once, and no sum is long enough to round a rare token away.
#pragma once

#include "core/row.h"
#include "rules/walk.h"

namespace specdec {

// max(p - tau q, 0), where NaN and the tokens of some children count as 0.
struct ResidualRow {
  const float *p, *q;  // q is not read if tau is 0
  float tau;
  Siblings without;

  // Of every kLanes-th token from `first` up to `end`. A batch's loads are in flight together.
  SPECDEC_INLINE float sum(int first, int end) const {
    constexpr int kBatch = 16;
    float total = 0.f;
    SPECDEC_NO_UNROLL
    for (; first < end; first += kBatch * kLanes) {
      const int left = (end - first + kLanes - 1) / kLanes;
      uint32_t wanted = (1u << lesser(left, kBatch)) - 1;
      without.each([&](int, int token) {
        const uint32_t distance = token - first;
        if (distance < kBatch * kLanes && distance % kLanes == 0)
          wanted &= ~(1u << distance / kLanes);
      });
      float own[kBatch], taken[kBatch];
      load(own, p, first, wanted);
      load(taken, q, first, tau != 0.f ? wanted : 0);
      SPECDEC_UNROLL
      for (int i = 0; i < kBatch; ++i) total += fmaxf(own[i] - tau * taken[i], 0.f);
    }
    return total;
  }

 private:
  template <int kCount>
  SPECDEC_INLINE static void load(float (&values)[kCount], const float* row, int first,
                                  uint32_t wanted) {
    SPECDEC_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] = wanted >> i & 1 ? row[first + i * kLanes] : 0.f;
  }
};

struct Parts {
  static constexpr int kCount = 32;
  static constexpr int kMaxCuts = 5;  // from kMaxVocabulary tokens down to one

  float mass[kCount];
  float through[kCount];  // the running sum
};

// `Lanes` has, besides what rules/tree.h lists:
//   weigh(masses, count, share)  for each part, stores the sum of share(part, lane) over the lanes
// `coin(cut, unused)` gives the coin for each cut. `unused` is how far into the chosen part the
// coin before it fell.
template <class Lanes, class Coin>
SPECDEC_INLINE Residual<float> draw_in_order(const ResidualRow& weights, int size, Parts& parts,
                                             Coin coin) {
  int begin = 0, end = size;
  float whole = 0.f, unused = 0.f;
  SPECDEC_NO_UNROLL
  for (int cut = 0;; ++cut) {
    constexpr int kSquare = Parts::kCount * kLanes;
    const int span = end - begin;
    const int each = span <= Parts::kCount ? 1 : (span + kSquare - 1) / kSquare * kLanes;
    const int count = (span + each - 1) / each;
    Lanes::weigh(parts.mass, count, [&](int part, int lane) {
      const int first = begin + part * each;
      return weights.sum(first + lane, lesser(first + each, end));
    });
    Lanes::each(count, [&](int part) {
      float sum = 0.f;
      for (int i = 0; i <= part; ++i) sum += parts.mass[i];
      parts.through[part] = sum;
    });
    const float total = parts.through[count - 1];
    if (!(total > 0.f && is_finite(total))) return {0.f, kNone};
    if (cut == 0) whole = total;

    // A coin that rounds up to the total takes the last part that adds to it.
    const float goal = coin(cut, unused) * total;
    const int part = Lanes::first(0, count, [&](int i) {
      return parts.through[i] == total || (parts.mass[i] > 0.f && parts.through[i] > goal);
    });
    begin += part * each;
    if (each == 1) return {whole, begin};
    end = lesser(begin + each, end);
    unused = (goal - (part > 0 ? parts.through[part - 1] : 0.f)) / parts.mass[part];
  }
}

}  // namespace specdec
