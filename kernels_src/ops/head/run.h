// Eight consecutive columns in float32, which is what one thread works on at a time.
#pragma once

#include "abi/head.h"
#include "core/row.h"

namespace specdec::head {

struct alignas(16) Run {
  struct alignas(16) Half {
    uint32_t words[kRunSize / 2];
  };

  float values[kRunSize];

  // Whether each whole run of the row can be loaded in vectors of 16 bytes.
  SPECDEC_INLINE static bool has_vectors(const Row& row) {
    return row.step == row.width() && reinterpret_cast<uintptr_t>(row.data) % sizeof(Half) == 0;
  }

  // A 16-bit dtype needs only the first of the two vectors.
  SPECDEC_INLINE static Run decoded(Dtype dtype, const Half* vectors) {
    const Row form{nullptr, 0, 0, dtype, false};
    Run run;
    SPECDEC_UNROLL
    for (int i = 0; i < kRunSize; ++i) {
      run.values[i] = form.decode(dtype == Dtype::kFloat32 ? vectors[i / 4].words[i % 4]
                                                           : vectors->words[i / 2] >> i % 2 * 16);
    }
    return run;
  }

  // Columns past the end of the row are 0.
  SPECDEC_INLINE static Run of(const Row& row, int number) {
    const int first = number * kRunSize;
    if (has_vectors(row) && first + kRunSize <= row.size) {
      const char* at = row.data + first * row.step;
      const Half vectors[] = {half_at(at), half_at(at + (row.width() - 2) * kRunSize)};
      if (row.dtype == Dtype::kBFloat16) return decoded(Dtype::kBFloat16, vectors);
      if (row.dtype == Dtype::kFloat16) return decoded(Dtype::kFloat16, vectors);
      return decoded(Dtype::kFloat32, vectors);
    }
    Run run;
    SPECDEC_UNROLL
    for (int i = 0; i < kRunSize; ++i)
      run.values[i] = first + i < row.size ? row.logit(first + i) : 0.f;
    return run;
  }

  // A widened state has the first halves of a step's runs and then the second halves, so that the
  // lanes of a warp load adjacent vectors.
  SPECDEC_INLINE static Run widened_at(const float* state, int number) {
    const Half vectors[] = {half_at(state + place_of(number)),
                            half_at(state + place_of(number) + kStepColumns / 2)};
    return decoded(Dtype::kFloat32, vectors);
  }

  // The same state from that run on. Runs that are a multiple of a step further can be found in it.
  SPECDEC_INLINE static const float* widened_from(const float* state, int number) {
    return state + place_of(number);
  }

  SPECDEC_INLINE void widen_into(float* state, int number) const {
    SPECDEC_UNROLL
    for (int half = 0; half < 2; ++half) {
      void* to = state + place_of(number) + half * kStepColumns / 2;
      memcpy(__builtin_assume_aligned(to, sizeof(Half)), values + half * 4, sizeof(Half));
    }
  }

  SPECDEC_INLINE float dot(const Run& other) const {
    float sum = 0.f;
    SPECDEC_UNROLL
    for (int i = 0; i < kRunSize; ++i) sum = fmaf(values[i], other.values[i], sum);
    return sum;
  }

  // Calls `action(value, i)` for each, with a reference to it.
  template <class Action>
  SPECDEC_INLINE Run& each(Action action) {
    SPECDEC_UNROLL
    for (int i = 0; i < kRunSize; ++i) action(values[i], i);
    return *this;
  }

 private:
  SPECDEC_INLINE static Half half_at(const void* at) {
#ifdef __CUDACC__
    return *static_cast<const Half*>(at);
#else
    Half half;
    return memcpy(&half, at, sizeof(Half)), half;
#endif
  }

  SPECDEC_INLINE static int place_of(uint32_t number) {
    constexpr int kRuns = kStepColumns / kRunSize;
    return number / kRuns * kStepColumns + number % kRuns * kRunSize / 2;
  }
};

}  // namespace specdec::head
