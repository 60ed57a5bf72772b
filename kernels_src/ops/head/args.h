// Finds the best tokens of an LM head without reading most of it.
//
// A small copy of the head, with 2 bits a weight, gives every token a rough score. The rows of the
// best few are then rescored with the head itself. A call has three stages:
//   rounding.h  turns each hidden state into 8-bit integers, as it turned the weights into the copy
//   screening   multiplies the two, and keeps all scores and the best one of each tile of tokens
//   rescoring   finds the best scores, and lists their tokens by their real logits
//
// The products are integers, and ties go to the lowest id. So a row's result does not depend on the
// batch, the schedule, the backend, or how the vocabulary is divided among ranks.
#pragma once

#include "abi/head.h"
#include "core/launch.h"
#include "core/sums.h"
#include "core/views.h"
#include "ops/head/run.h"

namespace specdec::head {

// A score is `step * step * product + along . along + bias`, of a token's terms and a state's.
struct alignas(16) Terms {
  float step;
  float bias;  // 0 for a state
  float along[kDirections];
};

SPECDEC_INLINE float score_of(int product, const Terms& token, const Terms& state) {
  float score = token.bias;
  SPECDEC_UNROLL
  for (int d = 0; d < kDirections; ++d) score = fmaf(token.along[d], state.along[d], score);
  return fmaf(float(product) * state.step, token.step, score);
}

// The copy is [tiles, spans, kTileTokens, kSpanBytes]. Byte b of a token's span holds its columns
// b, b + 16, b + 32 and b + 48, from the high bits down, as a tensor core's operand wants them.
constexpr int kSpanColumns = 4 * kSpanBytes;

// A field's two bits stand for -3, -1, 1 or 3 times this, which is the field at the top of a signed
// byte with the next bit set.
constexpr int kLevel = 32;

struct Copy {
  int size;     // of the vocabulary, or of this rank's slice
  int tiles;    // of tokens
  int columns;  // the hidden size, padded
  uint8_t* fields;
  Terms* terms;  // for each token

  // Rows of `columns` floats, which specdec_jit/_ops/head_columns.py describes: the mean row, the
  // scale of each column, and the directions.
  const Run* statistics;

  SPECDEC_INLINE int runs() const { return columns / kRunSize; }
  SPECDEC_INLINE Run mean(int run) const { return statistics[run]; }
  SPECDEC_INLINE Run scale(int run) const { return statistics[runs() + run]; }
  SPECDEC_INLINE Run direction(int d, int run) const { return statistics[(2 + d) * runs() + run]; }

  SPECDEC_INLINE uint8_t* span(int token, int span) const {
    const int64_t first = int64_t(token / kTileTokens) * (columns / kSpanColumns) + span;
    return fields + (first * kTileTokens + token % kTileTokens) * kSpanBytes;
  }
};

// The head itself.
struct Weights {
  Rows rows;  // by token
  Row bias;   // null for none
  float scale, softcap;

  SPECDEC_INLINE float bias_of(int token) const { return bias.data ? bias.logit(token) : 0.f; }

  SPECDEC_INLINE float logit(float product, float bias) const {
    const float scaled = (product + bias) * scale;
    return softcap > 0.f ? softcap * tanhf(scaled * exact_reciprocal(softcap)) : scaled;
  }
};

struct PackArgs {
  Copy copy;
  Weights weights;
};

// A token that has been rescored, as ranks exchange it.
struct Finding {
  int token;       // negative in a gap
  uint32_t depth;  // of its score, as in `Key`
  float logit;
};

static_assert(sizeof(Finding) == kFindingBytes);

struct Lists {
  int rescored;
  int keep;
  int32_t* ids;  // [rows, keep], like the next
  float* logits;
  int first_token;  // the id of the head's first row
};

struct HeadArgs {
  Copy copy;
  Weights weights;
  Rows states;
  int64_t rows;
  Lists out;

  // A rank writes [rows, rescored] of these instead.
  Finding* findings;

  // The rest is scratch memory. The backend screens the states in slabs, of a size of its choice.
  int slab;
  int8_t* rounded;        // [slabs, columns / kSpanBytes, slab, kSpanBytes]
  Terms* terms;           // [slabs, slab]
  float* widened;         // [rows, columns]: the states themselves
  uint16_t* scores;       // [rows, tiles, kTileTokens] in bfloat16
  uint16_t* tile_depths;  // [rows, tiles]: the depth of each tile's best score, as in `Key`
};

// Makes the lists from the findings of all ranks.
struct MergeArgs {
  const Finding* findings;  // [ranks, rows, rescored]
  int ranks;
  int64_t rows;
  Lists out;

  // `i` goes through the findings of all ranks.
  SPECDEC_INLINE Finding finding(int64_t row, int i) const {
    return findings[(i / out.rescored * rows + row) * out.rescored + i % out.rescored];
  }
};

void run(const PackArgs& args, const Launch& launch);
void run(HeadArgs args, const Launch& launch);
void run(const MergeArgs& args, const Launch& launch);

}  // namespace specdec::head
