// Rounds a row of the head to 2 bits a weight, and a hidden state to 8 bits.
//
// Both have outlying coordinates, which would take all the precision. So the columns are evened
// out, the parts along a few directions are taken out and kept exactly, and the rest is rotated
// until it is nearly Gaussian. None of this changes the product of a row and a state.
//
// `Block` is that of cuda/warp/block.cuh, and `runs` has room for the padded row.
#pragma once

#include "ops/head/args.h"

namespace specdec::head {

constexpr int kRoundingThreads = 512;

// Flips the signs of 4 or 8 values as the seed says, and applies a Hadamard transform to them.
template <int kCount>
SPECDEC_INLINE void mix(float (&values)[kCount], uint32_t seed) {
  constexpr float kGain = kCount == 4 ? 0.5f : 0.35355339f;
  const uint32_t spread = (seed + 1) * 0x9e3779b9u, signs = (spread ^ spread >> 15) * 0x85ebca6bu;
  SPECDEC_UNROLL
  for (int i = 0; i < kCount; ++i) values[i] *= signs >> 31 - i & 1 ? -kGain : kGain;
  SPECDEC_UNROLL
  for (int distance = 1; distance < kCount; distance *= 2) {
    SPECDEC_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (i & distance) continue;
      const float a = values[i], b = values[i + distance];
      values[i] = a + b, values[i + distance] = a - b;
    }
  }
}

// Among `count` values, mixes those whose places differ only in the `kBits` bits from `bit` up.
template <class Block, int kBits>
SPECDEC_INLINE void mix_bits(float* values, int count, int bit) {
  Block::each(count >> kBits, [&](int group) {
    float* first = values + (group >> bit << bit + kBits) + (group & (1 << bit) - 1);
    float own[1 << kBits];
    SPECDEC_UNROLL
    for (int i = 0; i < 1 << kBits; ++i) own[i] = first[i << bit];
    mix(own, group + (bit << 16));
    SPECDEC_UNROLL
    for (int i = 0; i < 1 << kBits; ++i) first[i << bit] = own[i];
  });
}

// Rotates a row whose runs have each been mixed. It goes on with values that lie 32 or more apart,
// as those are in one bank of shared memory. Two windows that overlap cover any length.
template <class Block>
SPECDEC_INLINE void rotate(float* values, int count) {
  const int bits = bit_length(count) - 1, rest = count - (1 << bits);
  SPECDEC_NO_UNROLL
  for (int window = 0; window <= (rest > 0); ++window) {
    SPECDEC_NO_UNROLL
    for (int bit = 5, taken; bit < bits; bit += taken) {
      taken = (bits - bit) % 3 ? 2 : 3;
      taken == 2 ? mix_bits<Block, 2>(values + window * rest, 1 << bits, bit)
                 : mix_bits<Block, 3>(values + window * rest, 1 << bits, bit);
    }
  }
}

// Takes the row from `evened(number of a run)`, and fills in `terms.along`.
template <class Block, class Evened>
SPECDEC_INLINE void spread_out(const Copy& copy, Evened evened, Run* runs, Terms& terms) {
  static_assert(kDirections == 2);
  const Sums along = Block::sums(copy.runs(), [&](int number) {
    const Run first = copy.direction(0, number), second = copy.direction(1, number);
    const Run own = runs[number] = evened(number);
    return Sums{own.dot(first), own.dot(second)};
  });
  terms.along[0] = along.first, terms.along[1] = along.second;
  Block::each(copy.runs(), [&](int number) {
    const Run first = copy.direction(0, number), second = copy.direction(1, number);
    Run own = runs[number];
    own.each([&](float& value, int i) {
      value -= along.first * first.values[i] + along.second * second.values[i];
    });
    mix(own.values, number);
    runs[number] = own;
  });
  rotate<Block>(reinterpret_cast<float*>(runs), copy.columns);
}

// A token past the last, or one whose row is not finite, gets a score of -inf.
template <class Block>
SPECDEC_INLINE void pack_token(const PackArgs& args, int token, Run* runs) {
  constexpr float kBestStep = 1.248f;  // for a Gaussian, over its mean magnitude
  const Copy& copy = args.copy;
  Row row = args.weights.rows.at(token, 0);
  if (token >= copy.size) row.size = 0;
  Terms terms{0.f, row.size ? args.weights.bias_of(token) : -INFINITY};
  const auto evened = [&](int number) {
    const Run mean = copy.mean(number), scale = copy.scale(number);
    return Run(Run::of(row, number).each([&](float& value, int i) {
      value = (value - mean.values[i]) * exact_reciprocal(scale.values[i]);
    }));
  };
  spread_out<Block>(copy, evened, runs, terms);

  const float* values = reinterpret_cast<float*>(runs);
  const auto [sizes, squares] = Block::sums(
      copy.columns, [&](int c) { return Sums{fabsf(values[c]), values[c] * values[c]}; });
  const float threshold = sizes * kBestStep * exact_reciprocal(float(copy.columns));
  Block::each(copy.columns / 4, [&](int byte) {
    const int span = byte / kSpanBytes, place = byte % kSpanBytes;
    int fields = 0;
    for (int column = place; column < kSpanColumns; column += kSpanBytes) {
      const float value = values[span * kSpanColumns + column];
      fields = fields << 2 | (value < 0.f ? 2 + (value > -threshold) : value >= threshold);
    }
    copy.span(token, span)[place] = uint8_t(fields);
  });
  // With this step, a state that points along the row gets its right score.
  const auto [small, large] = Block::sums(copy.columns, [&](int c) {
    const float size = fabsf(values[c]);
    return size < threshold ? Sums{size, 0.f} : Sums{0.f, size};
  });
  terms.step = squares > 0.f ? squares * exact_reciprocal((small + 3.f * large) * kLevel) : 0.f;
  if (!is_finite(squares) || terms.bias != terms.bias) terms = {0.f, -INFINITY};
  Block::each(1, [&](int) { copy.terms[token] = terms; });
}

// A row past the last fills up its slab with zeros.
template <class Block>
SPECDEC_INLINE void round_state(const HeadArgs& args, uint32_t row, Run* runs) {
  const Copy& copy = args.copy;
  Row state = args.states.at(row, 0);
  if (row >= args.rows) state.size = 0;
  Terms terms{};
  const auto evened = [&](int number) {
    const Run scale = copy.scale(number);
    Run own = Run::of(state, number);
    if (state.size) own.widen_into(args.widened + int64_t(row) * copy.columns, number);
    return Run(own.each([&](float& value, int i) { value *= scale.values[i]; }));
  };
  spread_out<Block>(copy, evened, runs, terms);

  const float most = Block::largest(copy.runs(), [&](int number) {
    float own = 0.f;
    Run(runs[number]).each([&](float value, int) { own = fmaxf(own, fabsf(value)); });
    return own;
  });
  terms.step = fmaxf(most * (1.f / 127), FLT_MIN);
  const float inverse = exact_reciprocal(terms.step);
  const uint32_t place = row % args.slab;
  int8_t* first = args.rounded + int64_t(row - place) * copy.columns + place * kSpanBytes;
  Block::each(copy.runs(), [&](int number) {
    constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    uint64_t bytes = 0;
    Run(runs[number]).each([&](float value, int i) {
      bytes |= uint64_t(bit_cast<uint32_t>(fmaxf(value * inverse, -127.f) + kRounder) & 0xff)
               << 8 * i;
    });
    void* to = first + number / 2 * args.slab * kSpanBytes + number % 2 * kRunSize;
    memcpy(__builtin_assume_aligned(to, sizeof(bytes)), &bytes, sizeof(bytes));
    if (number == 0) args.terms[row] = terms;
  });
}

}  // namespace specdec::head
