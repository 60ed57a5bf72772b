// The order of a row's tokens, and the product by which they are rescored.
#pragma once

#include "ops/head/args.h"

namespace specdec::head {

// Of two keys, the lower is the token with the higher value, or else with the lower id.
struct Key {
  static constexpr int kTokenBits = 24;

  uint64_t bits;

  // Maps bfloat16 scores to their depths, which fall as they rise. A NaN is the highest score. It
  // takes one score, or a pair.
  SPECDEC_INLINE static uint32_t depths_of(uint32_t scores) {
    return scores ^ (~scores >> 15 & 0x10001) * 0x7fff;
  }

  SPECDEC_INLINE static Key of(uint32_t depth, int token) {
    return {uint64_t(depth) << kTokenBits | uint32_t(token)};
  }

  // A NaN counts as impossible.
  SPECDEC_INLINE static Key of_logit(float logit, int token) {
    return of(flip_negative(bit_cast<int>(fmaxf(logit + 0.f, -INFINITY))) ^ INT32_MAX, token);
  }

  SPECDEC_INLINE int token() const { return uint32_t(bits) & (1u << kTokenBits) - 1; }
  SPECDEC_INLINE uint32_t depth() const { return uint32_t(bits >> kTokenBits); }
  SPECDEC_INLINE float logit() const { return bit_cast<float>(flip_negative(depth() ^ INT32_MAX)); }
  SPECDEC_INLINE bool operator<(Key other) const { return bits < other.bits; }
};

// Writes a row's entry of this rank, from the key of its logit. An impossible token is a gap.
SPECDEC_INLINE void put_entry(const Lists& out, int64_t row, int rank, Key key) {
  const float logit = key.logit();
  out.ids[row * out.keep + rank] = logit > -INFINITY ? out.first_token + key.token() : -1;
  out.logits[row * out.keep + rank] = logit;
}

SPECDEC_INLINE Finding finding_of(const Lists& out, Key chosen, Key rescored) {
  return {out.first_token + chosen.token(), chosen.depth(), rescored.logit()};
}

// In the product of a row of weights and a state, each of 32 lanes adds up every 32nd run.
SPECDEC_INLINE float product_of_lane(const Row& weights, const float* state, int lane) {
  float sum = 0.f;
  SPECDEC_NO_UNROLL
  for (int run = lane; run * kRunSize < weights.size; run += kLanes)
    sum += Run::of(weights, run).dot(Run::widened_at(state, run));
  return sum;
}

}  // namespace specdec::head
