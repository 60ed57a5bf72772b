// The leader's side of a pass: the order, and from the stripes' summaries to the tally.
#pragma once

#include "cuda/order.cuh"
#include "cuda/summary.cuh"

namespace specdec::cuda {

// The `Passes` of rules/verifier.h.
template <bool kWithQ>
class Leader {
 public:
  using Lanes = WarpLanes;
  static constexpr bool kTakesQ = kWithQ;

  SPECDEC_INLINE Leader(Desk& desk, const Team& team, bool looks_ahead)
      : desk_(desk), team_(team), looks_ahead_(looks_ahead) {}

  SPECDEC_INLINE void start(const Pass& pass) {
    const Term &p = pass.p, &q = pass.q;
    if (lane_id() == 0) {
      desk_.orders[round_ & 1] = {p.row.data,
                                  p.scale,
                                  pass.kind,
                                  pass.with_q,
                                  pass.draws,
                                  q.row.data,
                                  looks_ahead_ ? pass.likely_next : nullptr,
                                  q.scale,
                                  p.max,
                                  p.factor,
                                  q.max,
                                  q.factor,
                                  pass.noise};
    }
    block_sync();
  }

  SPECDEC_INLINE Tallies finish(const Pass& pass) {
    float stripe_boosts[4] = {}, token_boost = 0.f;
    if (pass.draws) {
      // Read back from the order, or the compiler would do this work before giving it.
      const Noise noise = desk_.orders[round_ & 1].noise;
      noise.stripe_boosts(lane_id(), stripe_boosts);
      token_boost = noise.token_boost(lane_id());
    }
    const bool two = kWithQ && pass.kind == Pass::kSurvey && pass.with_q;
    const int stripes = stripe_count(pass.p.row.size);
    const Summary* summaries = desk_.exchange.receive<Summary>(team_, round_++, stripes << two);

    const Table<kStripes> p(summaries, stripes);
    if (pass.p.scale == 0.f) return {{p.max(), 1.f, p.argmax()}, {}};
    if (two) {
      const Table<kStripes> q(summaries + kStripes, stripes);
      return {{p.max(), p.mass(pass.p.scale), -1}, {q.max(), q.mass(pass.q.scale), -1}};
    }
    const int won = p.race(pass.p.scale, stripe_boosts);
    const Candidate candidate = candidate_at(pass, won, 0);
    const float mass = p.mass(pass.p.scale);
    return {{p.max(), mass, race_tokens(pass, p.max(), won, candidate, token_boost)}, {}};
  }

  SPECDEC_INLINE void dismiss_readers() {
    if (lane_id() == 0) desk_.orders[round_ & 1].kind = Pass::kEnd;
    block_sync();
  }

 private:
  // The tokens of the lane that won are read again, here one to a lane and a tile at a time.
  struct Candidate {
    int token;
    uint32_t p_bits, q_bits;
  };

  SPECDEC_INLINE static Candidate candidate_at(const Pass& pass, int won, int turn) {
    const uint32_t stripe = uint32_t(won) / kLanes % kStripes;
    const int token =
        won < 0 ? -1 : token_at(stripe + turn * kStripes, won & kLanes - 1, lane_id());
    return {token, pass.p.row.load(token), kWithQ ? pass.q.row.load(pass.with_q ? token : -1) : 0};
  }

  SPECDEC_INLINE static int race_tokens(const Pass& pass, float max, int won, Candidate candidate,
                                        float boost) {
    Runner runner;
#pragma unroll 1
    for (int turn = 1;; ++turn) {
      const float p = pass.p.row.decode(candidate.p_bits);
      const float own =
          pass.kind == Pass::kResidual
              ? residual_weight(pass.p, p, pass.q, pass.q.row.decode(candidate.q_bits))
              : weight(p, max, pass.p.scale);
      runner.enter(candidate.token, own * boost);
      if (turn * kStripes * kTileSize >= pass.p.row.size) return runner.warp_winner();
      candidate = candidate_at(pass, won, turn);
      boost = pass.noise.token_boost(turn * kLaneSize + lane_id());
    }
  }

  Desk& desk_;
  const Team team_;
  const bool looks_ahead_;
  int round_ = 0;
};

}  // namespace specdec::cuda
