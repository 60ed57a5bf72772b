// Counter-based randomness: every random number is a pure function of what it is for.
#pragma once

#include "core/row.h"

namespace specdec {

struct Words {
  uint32_t x, y, z, w;
};

// Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3").
SPECDEC_INLINE Words philox(uint64_t key, Words c) {
  uint32_t k0 = uint32_t(key), k1 = uint32_t(key >> 32);
  SPECDEC_UNROLL
  for (int round = 0; round < 10; ++round) {
    const Product a = multiply(0xD2511F53u, c.x), b = multiply(0xCD9E8D57u, c.z);
    c = {b.high ^ c.y ^ k0, b.low, a.high ^ c.w ^ k1, a.low};
    k0 += 0x9E3779B9u;
    k1 += 0xBB67AE85u;
  }
  return c;
}

// The key of one request when a whole batch shares one seed.
SPECDEC_INLINE uint64_t key_for_row(uint64_t seed, uint64_t row) {
  const Words words = philox(seed, {~0u, ~0u, uint32_t(row), uint32_t(row >> 32)});
  return uint64_t(words.y) << 32 | words.x;
}

// What a stream of random numbers is for. Streams of different purposes never overlap.
// The values decide seeded results: add new ones at the end.
enum class Purpose : uint32_t {
  kSample,  // the token at one position; shared by `sample` and the match rule
  kAccept,  // the coin of a sampled draft
  kRedraw,  // the token that ends a step with sampled drafts
  kStop,    // under the block rule, the coin of a node whose children have all failed
  kDraft,   // a child drawn for a node
};

struct Noise {
  uint64_t key;
  uint64_t position;
  // Bits 0 to 9 are the node, 16 to 19 the purpose, 20 to 29 a drafted child, 30 marks a backup
  // draw, and 31 a repeated one. Its turn takes the bits of the child, or in a draft bits 10 to 15.
  uint32_t stream;

  SPECDEC_INLINE static Noise of(uint64_t key, uint64_t position, Purpose purpose, int node) {
    return {key, position, uint32_t(purpose) << 16 | uint32_t(node)};
  }

  // Independent streams, for when a filter drops a draw. The backup draw's lane boosts come with
  // this one's at no cost.
  SPECDEC_INLINE Noise backup() const { return {key, position, stream | kBackup}; }
  SPECDEC_INLINE Noise again(int turn) const {
    const bool is_draft = Purpose(stream >> 16 & 15) == Purpose::kDraft;
    return {key, position, stream | 1u << 31 | turn << (is_draft ? 10 : 20)};
  }

  SPECDEC_INLINE Noise for_child(int child) const { return {key, position, stream | child << 20}; }

  SPECDEC_INLINE float coin() const { return uniform(words(0).x); }

  // Draws use the Gumbel-max trick in its exponential form, which we call a race. Each entrant's
  // speed is its weight times a boost of 1 / Exp(1), so it is the fastest with probability
  // weight / total, and neither the total nor a sort is needed.
  //
  // A draw is three races: among the stripes of a row, among the lanes of the stripe that won, and
  // among the tokens of that lane. Only the winner's inner race counts, so all stripes and lanes
  // can share one set of boosts, which is ready before the row has been read.
  SPECDEC_INLINE void stripe_boosts(int lane, float (&boosts)[4]) const {  // of lane + 32 i
    const Words w = words(1 << 16 | lane);
    boosts[0] = boost(w.x), boosts[1] = boost(w.y), boosts[2] = boost(w.z), boosts[3] = boost(w.w);
  }
  SPECDEC_INLINE float lane_boost(int lane) const {
    const Words w = Noise{key, position, stream & ~kBackup}.words(2 << 16 | lane);
    return boost(stream & kBackup ? w.y : w.x);
  }
  SPECDEC_INLINE float token_boost(int place) const { return boost(words(3 << 16 | place).x); }

  // The three races by number: the stripe, lane or place by which a token enters one, and its
  // boost.
  static constexpr int kLevels = 3;

  SPECDEC_INLINE static int entrant_of(uint32_t token, int level) {
    if (level < 2) return level == 0 ? token / kTileSize % kStripes : token / kRunSize % kLanes;
    const int place = token % kTileSize / (kRunSize * kLanes) * kRunSize + token % kRunSize;
    return token / (kTileSize * kStripes) * kLaneSize + place;
  }

  SPECDEC_INLINE float boost_of(uint32_t entrant, int level) const {
    const bool is_second = level == 1 && stream & kBackup;
    const Words w = Noise{key, position, is_second ? stream & ~kBackup : stream}.words(
        level + 1 << 16 | (level == 0 ? entrant % kLanes : entrant));
    const int word = level == 0 ? entrant / kLanes : is_second;
    return boost(word == 0 ? w.x : word == 1 ? w.y : word == 2 ? w.z : w.w);
  }

 private:
  static constexpr uint32_t kBackup = 1u << 30;

  SPECDEC_INLINE Words words(uint32_t index) const {
    return philox(key, {index, stream, uint32_t(position), uint32_t(position >> 32)});
  }

  // In (0, 1), with 32 bits of resolution near 0, where rare events are decided.
  SPECDEC_INLINE static float uniform(uint32_t word) {
    return fminf(fmaf(float(word), 0x1p-32f, 0x1p-33f), 1.f - 0x1p-24f);
  }

  // -1 / log(1 - u), to 1e-6. The series is for small u, which 1 - u would round away.
  SPECDEC_INLINE static float boost(uint32_t word) {
    const float u = uniform(word);
    float series = 1.f / 7;
    SPECDEC_UNROLL
    for (int n = 6; n > 0; --n) series = fmaf(series, u, 1.f / n);
    const float small = series * u, large = -kLn2 * log_of_two(1.f - u);
    return reciprocal(u < 0.125f ? small : large);
  }
};

}  // namespace specdec
