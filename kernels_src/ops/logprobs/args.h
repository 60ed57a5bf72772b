// What a verification is to say about each token that it emits, beyond the token itself.
#pragma once

#include "core/views.h"

namespace specdec {

// Outputs are laid out like the emitted tokens.
struct LogprobArgs {
  bool is_wanted;
  LogprobsOf of;
  int top;
  Output<float> logprobs, entropy;
  IdLists ranks, top_ids;  // a rank is a list of one entry
  ListOutput<float> top_logprobs;
  int skipped;  // requests, between two that are described

  SPECDEC_INLINE int64_t request_of(int64_t item) const { return item * (skipped + 1); }
};

}  // namespace specdec
