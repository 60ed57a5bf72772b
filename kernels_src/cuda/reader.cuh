// The readers' side of a pass: from tiles to one summary per stripe.
#pragma once

#include "cuda/order.cuh"
#include "cuda/summary.cuh"

namespace specdec::cuda {

template <class Tile, bool kWithQ>
class Reader {
 public:
  // `p` and `q` give the form of the rows, and orders say where they are.
  SPECDEC_INLINE Reader(Desk& desk, const Team& team, int warp, const Row& p, const Row& q)
      : desk_(desk),
        team_(team),
        p_(p),
        q_(q),
        first_stripe_(team.rank + team.size * (warp - 1)),
        stripe_step_(team.size * (blockDim.x / kLanes - 1)) {}

  // The first order is to survey `first_p`, if that is not null, or to end. So its first tile need
  // not wait for the leader.
  SPECDEC_INLINE void serve(const char* first_p) {
    Tile tile{};
    if (first_p) tile.load(at(p_, first_p), first_stripe_);
    for (;; ++round_) {
      block_sync();
      if (order().kind == Pass::kEnd) return;
      if (first_stripe_ >= stripe_count(p_.size)) {
        // There are more warps than stripes.
      } else if (kWithQ && order().kind == Pass::kResidual) {
        residual();
      } else {
        if (round_ > 0) tile.load(at(p_, order().p), first_stripe_);
        survey(tile);
        if (const char* next = order().likely_next) prefetch_tile(at(p_, next), first_stripe_);
      }
      tile = {};
      desk_.exchange.leave(team_);
    }
  }

 private:
  static constexpr int kPastTheEnd = kMaxVocabulary / kTileSize;

  // A warp goes through a stripe of p, then that stripe of q, then on to its next stripe.
  struct Cursor {
    int tile;
    bool in_q;

    SPECDEC_INLINE bool starts_stripe() const { return tile < kStripes; }
    SPECDEC_INLINE int stripe() const { return uint32_t(tile) % kStripes; }
  };

  SPECDEC_INLINE Cursor after(Cursor c, bool with_q) const {
    if ((c.tile + kStripes) * kTileSize < p_.size) return {c.tile + kStripes, c.in_q};
    if (with_q && !c.in_q) return {c.stripe(), true};
    const int next = c.stripe() + stripe_step_;
    return {next < stripe_count(p_.size) ? next : kPastTheEnd, false};
  }

  SPECDEC_INLINE static bool ends_stripe(Cursor next) {
    return next.starts_stripe() || next.tile == kPastTheEnd;
  }

  SPECDEC_INLINE static Row at(Row row, const char* data) {
    row.data = data;
    return row;
  }

  SPECDEC_INLINE Row row_at(Cursor c) const {
    return kWithQ && c.in_q ? at(q_, order().q) : at(p_, order().p);
  }

  SPECDEC_INLINE const Order& order() const { return desk_.orders[round_ & 1]; }

  // `tile` holds the first tile.
  SPECDEC_INLINE void survey(Tile& tile) {
    const bool with_q = kWithQ && order().with_q;
    const float boost = order().draws ? order().noise.lane_boost(lane_id()) : 0.f;
    Summary share{};
    for (Cursor here{first_stripe_, false};;) {
      const Cursor next = after(here, with_q);
      const bool last = next.tile == kPastTheEnd;
      const float scale = kWithQ && here.in_q ? order().q_scale : order().p_scale;
      tile.settle(row_at(here));
      const float max = warp_max(tile.max());
      // Not earlier: a warp that waits for one load waits for all that it has in flight.
      Tile ahead;
      if constexpr (Tile::kTwoFit) {
        ahead = {};
        if (!last) ahead.load(row_at(next), next.tile);
      }
      const Summary part =
          scale > 0.f ? weigh_tile(tile, max, scale) : argmax_tile(tile, max, here.tile);
      share = here.starts_stripe() ? part : merge(share, part, scale);
      if (ends_stripe(next)) send(here, share, scale, boost);
      if (last) return;
      here = next;
      if constexpr (Tile::kTwoFit) {
        tile = ahead;
      } else {
        tile.load(row_at(here), here.tile);
      }
    }
  }

  SPECDEC_INLINE void residual() {
    using Half = typename Tile::Half;
    float boost = 0.f, mass = 0.f;
    for (Cursor here{first_stripe_, false}; here.tile != kPastTheEnd;) {
      const Order& o = order();
      Term p{at(p_, o.p), o.p_scale, o.p_max, o.p_factor},
          q{at(q_, o.q), o.q_scale, o.q_max, o.q_factor};
      if (!o.with_q) q.row.size = 0;
      float chains[4] = {};
#pragma unroll 1
      for (int first = 0; first < kLaneSize; first += Half::kCount) {
        Half p_part, q_part;
        p_part.load(p.row, here.tile, first);
        q_part.load(q.row, here.tile, first);
        if (boost == 0.f) boost = o.noise.lane_boost(lane_id());
        p_part.settle(p.row);
        q_part.settle(q.row);
#pragma unroll
        for (int i = 0; i < Half::kCount; ++i)
          chains[i % 4] += residual_weight(p, p_part[i], q, q_part[i]);
      }
      mass = (here.starts_stripe() ? 0.f : mass) + sum_values<4>([&](int i) { return chains[i]; });
      const Cursor next = after(here, false);
      if (ends_stripe(next)) send(here, {0.f, mass, 0}, 1.f, boost);
      here = next;
    }
  }

  SPECDEC_INLINE void send(Cursor here, const Summary& share, float scale, float boost) {
    Summary whole = across_lanes(share, scale);
    if (scale > 0.f) whole.index = here.stripe() * kLanes + fastest_lane(share.mass * boost);
    desk_.exchange.broadcast(team_, round_, here.in_q * kStripes + here.stripe(), whole);
  }

  Desk& desk_;
  const Team team_;
  const Row &p_, &q_;
  const int first_stripe_, stripe_step_;
  int round_ = 0;
};

}  // namespace specdec::cuda
