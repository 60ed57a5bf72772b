// How the warps of a block divide the work of verification.
//
// Warp 0 is the leader: it runs the walk, and gives a command for each pass. The other warps are
// readers, which only read rows. So the walk's state and the tiles never compete for registers, and
// the leader has time to spare during a pass. The leaders of a team all receive the same summaries,
// and so take the same steps without talking to each other.
#pragma once

#include "cuda/passes/histogram.cuh"
#include "cuda/passes/places.cuh"
#include "cuda/passes/summary.cuh"
#include "rules/request.h"

namespace specdec::cuda {

// What a reader needs first of a command, and gets in one load.
struct alignas(16) Brief {
  Pass::Kind kind;
  bool with_q, draws, argmax;
  uint8_t team_size, rank;  // 1 and 0 while the block works alone
  bool is_preloaded;        // the readers already hold their first tile of p
  uint8_t rows_ahead;       // if not 0, the row that many further on is likely to be read next
  float p_scale;
  int round;  // of the exchange
};

// A `Pass` without what is the same for the whole launch.
struct Command : Brief {
  const char* p;
  const uint32_t* allowed;
  Mending mending;
  Noise noise;

  const char* q;
  float q_scale;
  float p_max, p_factor, q_max, q_factor;
  uint32_t stripes[kStripes / kLanes];  // in kResidual, a bit for each one that is to be read

  // With filters:
  Cutoff cutoff;
  bool entropy;
  KeyRange range;
  uint8_t wanted[kStripes];  // in kHistogram and kTop, the stripes that the readers share out
  int wanted_count;

  Siblings without;    // with `kSkipsSiblings`
  const char* listed;  // with `kTakesLists`: the ids of `Pass::listed`
  int edited_node;     // with `kEdits`: the node of p, or kNone if its request has no edits

  // With `kTakesNotes`:
  Summary* notes;
  bool has_raw_notes;
};

// What a block's leader and readers share.
template <bool kFilters>
struct SharedStorage {
  Exchange<2 * kStripes> exchange;  // the stripes of p, then those of q
  Command commands[2];              // a reader with no stripe may lag one command behind

  SPECDEC_INLINE void clear() {}
};

template <>
struct SharedStorage<true> : SharedStorage<false> {
  // Of the last row that the filters looked into. 48 bytes apart, these have no bank conflicts.
  struct {
    StripeStats stripe;
    float mass;
    int winners;
  } stripe_stats[kStripes];
  Histogram histogram;

  SPECDEC_INLINE void clear() { histogram.clear(); }
};

// Passes cover the longer of the two rows.
template <class Traits>
SPECDEC_INLINE int pass_size(const Batch& batch) {
  if (Traits::kTakesQ && Traits::kTakesLists) return batch.longest_row();
  return Traits::kTakesQ ? batch.token_limit : batch.target.first.size;
}

}  // namespace specdec::cuda
