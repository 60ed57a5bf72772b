// Draws from a short list of tokens, by the same races as from a whole row (see core/noise.h).
#pragma once

#include "rules/pass.h"

namespace specdec {

// Returns the number of the entry that wins, or kNone if none has any weight. `sums` is scratch.
template <class Lanes>
SPECDEC_INLINE int race_list(const Candidate* entries, const float* weights, int count,
                             const Noise& noise, float (&sums)[kStripes]) {
  int won = 0;
  uint32_t decided = 0;  // the bits that a token has to share with the last winner
  SPECDEC_NO_UNROLL
  for (int level = 0; level < Noise::kLevels; ++level) {
    const int winner = entries[won].token;
    const auto group_of = [&](int i) {
      const int token = entries[i].token;
      return (token ^ winner) & decided ? kNone : Noise::entrant_of(token, level);
    };
    const bool is_last = level + 1 == Noise::kLevels;
    if (!is_last) {
      Lanes::each(kStripes, [&](int group) { sums[group] = 0.f; });
      Lanes::each_in_order(count, group_of, [&](int i, int group) { sums[group] += weights[i]; });
    }
    won = Lanes::fastest(count, [&](int i) {
      const int group = group_of(i);
      const float weight = group == kNone || weights[i] == 0.f ? 0.f
                           : is_last                           ? weights[i]
                                                               : sums[group];
      return weight * noise.boost_of(greater(group, 0), level);
    });
    if (won == kNone || is_last) break;
    // Most stripes hold only one of the tokens. One lane looks, before any clears the sums again.
    bool is_alone = false;
    Lanes::each(1, [&](int) { is_alone = sums[group_of(won)] == weights[won]; });
    if (Lanes::any(is_alone)) break;
    decided |= level == 0 ? (kStripes - 1) * kTileSize : (kLanes - 1) * kRunSize;
  }
  return won;
}

}  // namespace specdec
