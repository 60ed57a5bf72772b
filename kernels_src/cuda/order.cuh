// How the warps of a block divide the work of verification.
//
// Warp 0 leads: it runs the walk and orders passes. The other warps only read rows. So the walk's
// state and the tiles never compete for registers, and the leader has time to spare during a pass.
// The leaders of a team all get the same summaries, and so take the same steps without talking.
#pragma once

#include "cuda/team.cuh"
#include "rules/pass.h"

namespace specdec::cuda {

// A `Pass` without what is the same for the whole launch.
struct alignas(16) Order {
  const char* p;
  float p_scale;
  Pass::Kind kind;
  bool with_q, draws;

  const char* q;
  const char* likely_next;
  float q_scale;
  float p_max, p_factor, q_max, q_factor;
  Noise noise;
};

// What a block's leader and readers share.
struct Desk {
  Exchange<2 * kStripes> exchange;  // the stripes of p, then those of q
  Order orders[2];                  // a reader with no stripe may lag one order behind
};

}  // namespace specdec::cuda
