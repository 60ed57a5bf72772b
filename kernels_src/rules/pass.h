// The full-vocabulary passes that the rules ask a backend for.
#pragma once

#include "core/noise.h"
#include "core/row.h"
#include "rules/edits.h"

namespace specdec {

// For each of the target's first `size` tokens, its place in the draft's vocabulary, or -1.
struct DraftVocabularyMap {
  const int32_t* data;  // null where the two vocabularies number tokens alike
  int size;

  SPECDEC_INLINE int of(int token) const {
    return !data ? token : uint32_t(token) < uint32_t(size) ? data[token] : -1;
  }
};

// A row read as a distribution.
struct ScaledRow {
  Row row;
  float scale;
  float max;                // except in kRowStats: the row's largest logit
  float factor;             // kResidual only: what its weights are multiplied by
  const uint32_t* allowed;  // a bit for each token, or null for all
  DraftVocabularyMap vocabulary_map;
  const Edits* edits;  // null for none
  int node;            // with edits: whose row this is
  Mending mending;     // comes after the edits

  // The stored value for one of the target's tokens.
  SPECDEC_INLINE uint32_t load(int token) const {
    const uint32_t bits = row.load(vocabulary_map.of(token));
    const bool barred =
        allowed && uint32_t(token) < uint32_t(row.size) && !(allowed[token / 32] >> token % 32 & 1);
    return barred ? row.blank() : bits;
  }

  // The token's logit, given its stored value.
  SPECDEC_INLINE float decode(int token, uint32_t bits) const {
    if (!edits) return mending.apply(row.decode(bits));
    const Seen seen = edits->history().find(token);
    return mending.apply(edits->apply(node, token, seen, row.decode(bits)));
  }

  SPECDEC_INLINE float logit(int token) const { return decode(token, load(token)); }

  // One that holds every logit of the row.
  SPECDEC_INLINE Dtype dtype() const { return edits ? Dtype::kFloat32 : row.dtype; }
};

// The tokens of a histogram's bin, or of several. Weights are integers here, so that their sums do
// not depend on the order in which threads add them.
struct alignas(16) Amount {
  uint64_t mass;
  uint32_t count;
  uint32_t is_fine;  // only of one bin that spans several keys: some logit in it is no bfloat16

  SPECDEC_INLINE static uint64_t mass_of(float weight) { return uint64_t(weight * 0x1p40f); }
  SPECDEC_INLINE float weight() const { return float(mass) * 0x1p-40f; }
  SPECDEC_INLINE Amount operator+(const Amount& b) const {
    return {mass + b.mass, count + b.count, 0};
  }
};

// Numbers the values of a dtype in their order, without the low bits that it never sets.
struct Keys {
  int dropped;

  SPECDEC_INLINE explicit Keys(Dtype dtype)
      : dropped(dtype == Dtype::kBFloat16  ? 16
                : dtype == Dtype::kFloat16 ? 13
                                           : 0) {}

  // Adding 0 makes -0 and +0 one value.
  SPECDEC_INLINE int of(float value) const {
    return flip_negative(bit_cast<int>(value + 0.f)) >> dropped;
  }

  // The keys between those of two adjacent bfloat16 values differ only in these bits.
  SPECDEC_INLINE int fine_bits() const { return 16 - dropped; }

  SPECDEC_INLINE float value(int key) const {
    const uint32_t low = key < 0 ? (1u << dropped) - 1 : 0;
    return bit_cast<float>(flip_negative(int(uint32_t(key) << dropped | low)));
  }
};

// One round of a radix select: the keys from `top` down to `top - span`, in bins of 2^shift. A
// token's key is that of its logit. A range `of_ties` holds only the tokens at the pass's cutoff,
// and their keys are their negated ids.
struct KeyRange {
  static constexpr int kBins = 256;

  int top;
  uint32_t span;
  int16_t shift;
  bool of_ties;

  // A bin's mass then follows from its count.
  SPECDEC_INLINE bool has_one_logit_a_bin() const { return (shift == 0) | of_ties; }

  // For a token whose logit is at least `cutoff`. What does not belong in the range lies above it.
  SPECDEC_INLINE int key_of(const Keys& keys, int token, float logit, float cutoff) const {
    return !of_ties ? keys.of(logit) : logit == cutoff ? -token : 1;
  }

  SPECDEC_INLINE bool may_hold_some(int tile) const {
    const int first = tile * kTileSize;
    return !of_ties | ((first + kTileSize > -top) & (first <= -key_at(span)));
  }

  SPECDEC_INLINE uint32_t depth(int key) const { return uint32_t(top) - uint32_t(key); }
  SPECDEC_INLINE int key_at(uint32_t depth) const { return int(uint32_t(top) - depth); }
};

struct Candidate {
  int token;
  float logit;
};

// What a `kTop` pass is to find: the tokens that one cutoff keeps, and the number that another
// does.
struct Survey {
  Cutoff listed, counted;
};

struct Tally {
  int listed, counted;
};

// The listed tokens of a survey, unless they are too many.
struct Shortlist {
  static constexpr int kCapacity = 512;

  Candidate best[kCapacity];  // by falling logit, and then by rising id
};

struct Pass {
  enum Kind : uint8_t {
    kRowStats,   // the largest logit of p and, unless its scale is 0, the total weight; apart from
                 // that, the same of q
    kResidual,   // the total of max(p - q, 0), and a draw from it
    kHistogram,  // the amounts of p's tokens in the bins of a range of keys
    kEnd,        // no more passes for this request
    kTop,        // a `Survey` of p
    kPart,       // on a GPU, the argmax of one block's part of p
  };

  ScaledRow p, q;
  Noise noise;
  Kind kind;
  bool with_q;
  bool draws;        // a token, in proportion to the residual or, in kRowStats without q, to p
  bool argmax;       // the token of kRowStats is the first with the largest logit
  Siblings without;  // tokens that count as impossible in both rows

  // The tokens of a sparse q, or null. With `with_q`, kRowStats reads p without them in place of q,
  // and draws from that. In kResidual they count as impossible.
  TokenLists listed;

  // In kRowStats, see `Batch::notes`. They describe p as the pass reads it, unless they are raw.
  float* notes;
  bool has_raw_notes;

  // Except in kRowStats:
  Cutoff cutoff;          // the tokens of p that it drops count as impossible
  bool entropy;           // kResidual without q: weigh each token by -p log2 p instead
  bool has_stripe_stats;  // a hint: `keep_stripe_stats` was last called for this p
  bool wants_only_token;  // a hint: the total is not needed, and the last pass opened this node
  KeyRange range;
};

// What kRowStats leaves known about one stripe of p.
struct alignas(16) StripeStats {
  float max;
  float second;  // the largest logit in the lanes that do not have `max`
  float max_weight, second_weight;
  float rest;  // a little over the weight of its other tokens

  // Weights, and `mass`, are relative to the row's largest logit.
  SPECDEC_INLINE static StripeStats of(float max, float second, float mass, float row_max,
                                       float scale) {
    const float first = weight(max, row_max, scale), next = weight(second, row_max, scale);
    return {max, second, first, next, mass * 1.00001f - first - next};
  }
};

struct Reduction {
  float max;   // not finite if the row has a NaN, a +inf, or only -inf
  float mass;  // the total weight, relative to `max`
  int token;   // -1 if there was nothing to draw
};

struct Reductions {
  Reduction p, q;
};

// Runs the kRowStats pass that `stats()` gives, which has to read its row with `mending`, until
// that is complete. The maximum is then -inf if no token is possible.
template <class Passes, class Stats>
SPECDEC_INLINE Reduction read_mended(Passes& passes, const Stats& stats, Mending& mending) {
  for (;;) {
    const Pass pass = stats();
    passes.start(pass);
    const Reduction whole = passes.finish(pass).p;
    if (!mending.learn(whole.max)) return whole;
  }
}

SPECDEC_INLINE float residual_weight(const ScaledRow& p, float p_logit, const ScaledRow& q,
                                     float q_logit) {
  const float taken = weight(q_logit, q.max, q.scale) * q.factor;
  return fmaxf(fmaf(weight(p_logit, p.max, p.scale), p.factor, -taken), 0.f);
}

SPECDEC_INLINE float entropy_term(float p) {
  return p > FLT_MIN ? fmaxf(-p * log_of_two(p), 0.f) : 0.f;
}

// The same for one token of a pass. `without` is left to the backend.
SPECDEC_INLINE float residual_weight(const Pass& pass, int token, float p_logit, float q_logit) {
  const float left = residual_weight(pass.p, pass.cutoff.apply(token, p_logit), pass.q, q_logit);
  return pass.entropy ? entropy_term(left) : left;
}

}  // namespace specdec
