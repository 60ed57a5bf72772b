// The arguments of a verification whose caller has already turned the target's logits into sampled
// tokens or probabilities, as the peers' kernels expect.
#pragma once

#include "core/launch.h"
#include "core/views.h"

namespace specdec {

enum class Provided : uint8_t {
  kPicks,   // the target's own token at each node, for the match rule
  kTarget,  // p, from which that token is drawn
  kBoth,    // p and q, for the token rule on a chain
};

// A [requests] output that is either overwritten or added to.
struct Counter {
  Output<int32_t> cells;
  bool adds;

  SPECDEC_INLINE void put(int64_t request, int value) const {
    if (adds) value += uint32_t(*cells.at(request, 0));
    cells.put(request, 0, value);
  }
};

struct FromProbsArgs {
  Provided provided;
  int64_t requests;
  int nodes;      // per request, the root included
  int max_depth;  // of accepted drafts
  int token_limit;

  Ids tokens;                     // column n - 1 holds the token of node n
  Ids first_child, next_sibling;  // null for chains
  Ids picks;
  Rows p, q;  // contiguous float32

  Ids coins;  // floats: column n judges the children of node n. If null, the seed gives all coins.
  Setting last_coin, seed, offset;

  // With Provided::kTarget, a child stands if p reaches `sure`, or if the coin is under (or at, if
  // `inclusive`) the children's running sum over `divisor`. Anything but 1 for either is lossy.
  float sure, divisor;
  bool inclusive;
  bool subtracts;     // q is taken off the row where children failed. Their p is noted in q anyway.
  float no_proposal;  // with Provided::kBoth, a larger q means that there was no draft

  // The text goes either to `out_tokens`, or node by node to `out_next` with the path's flat rows
  // in `out_rows`. Of these two, cells off the path are left alone.
  Output<int32_t> out_tokens, out_next, out_rows;
  Counter out_accepted;
  Counter out_passed;  // the drafts that pass their own test, accepted or not
};

void run(const FromProbsArgs& args, const Launch& launch);

}  // namespace specdec
