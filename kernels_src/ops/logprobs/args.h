// What a verification is to say about each token that it emits, beyond the token itself.
#pragma once

#include "core/views.h"

namespace specdec {

// The distribution that is described. Mirrored by specdec_jit/_logprobs.py.
enum class LogprobsOf : uint8_t {
  kRaw,      // after the bitmask alone
  kScaled,   // also after the edits and the temperature
  kSampled,  // also after the filters
};

// Outputs are laid out like the emitted tokens.
struct LogprobArgs {
  bool is_wanted;
  LogprobsOf of;
  int top;
  Output<float> logprobs, entropy;
  IdLists ranks, top_ids;  // a rank is a list of one entry
  ListOutput<float> top_logprobs;
};

}  // namespace specdec
