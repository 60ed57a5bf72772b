// The readers' side of a pass: from tiles to one summary per stripe.
#pragma once

#include "cuda/passes/command.cuh"
#include "cuda/passes/summary.cuh"

namespace specdec::cuda {

template <class Tile, class Traits>
class Reader {
 public:
  static constexpr bool kWithQ = Traits::kTakesQ, kOptions = Traits::kOptions,
                        kFilters = Traits::kFilters;

  // `args` gives the form of the rows, and orders say where they are.
  SPECDEC_INLINE Reader(const Batch& args, SharedStorage<kFilters>& shared, const Team& team,
                        int warp)
      : args_(args),
        shared_(shared),
        team_(team),
        first_stripe_(team.rank + team.size * (warp - 1)),
        stripe_step_(team.size * (blockDim.x / kLanes - 1)) {}

  // The first order is to survey `first_p`, if that is not null, or to end. So its first tile need
  // not wait for the leader.
  SPECDEC_INLINE void serve(const char* first_p) {
    Tile tile{};
    if (first_p) tile.load(p_at(first_p), first_stripe_);
    for (;; ++turn_) {
      block_sync();
      const Pass::Kind kind = command().kind;
      if (kind == Pass::kEnd) return;
      if (first_stripe_ >= stripe_count(size())) {
        // There are more warps than stripes.
      } else if ((kWithQ || kFilters) && kind == Pass::kResidual) {
        residual();
      } else if (kFilters && kind == Pass::kHistogram) {
        histogram();
      } else {
        if (turn_ > 0) tile.load(p_at(command().p), first_stripe_);
        row_stats(tile);
        if (const int rows = command().likely_next) {
          prefetch_tile(p_at(command().p + rows * args_.target.row_stride), first_stripe_);
        }
      }
      tile = {};
      if (kFilters && kind == Pass::kHistogram) {
        block_sync();
      } else {
        shared_.exchange.leave(team_);
      }
    }
  }

 private:
  static constexpr int kPastTheEnd = kMaxVocabulary / kTileSize;

  struct Boosts {
    float first, backup;
  };

  // A warp goes through a stripe of p, then that stripe of q, then on to its next stripe.
  struct Cursor {
    int tile;
    int in_q;

    SPECDEC_INLINE bool starts_stripe() const { return tile < kStripes; }
    SPECDEC_INLINE int stripe() const { return uint32_t(tile) % kStripes; }
  };

  SPECDEC_INLINE Cursor after(Cursor c, bool with_q) const {
    if ((c.tile + kStripes) * kTileSize < size()) return {c.tile + kStripes, c.in_q};
    if (with_q && !c.in_q) return {c.stripe(), 1};
    const int next = c.stripe() + stripe_step_;
    return {next < stripe_count(size()) ? next : kPastTheEnd, 0};
  }

  SPECDEC_INLINE static bool ends_stripe(Cursor next) {
    return next.starts_stripe() || next.tile == kPastTheEnd;
  }

  SPECDEC_INLINE static Row at(Row row, const char* data) {
    row.data = data;
    return row;
  }

  SPECDEC_INLINE Row p_at(const char* data) const { return at(args_.target.first, data); }
  SPECDEC_INLINE Row q_at(const char* data) const { return at(args_.draft.first, data); }
  SPECDEC_INLINE int size() const { return pass_size<kWithQ, kOptions>(args_); }
  SPECDEC_INLINE const Command& command() const { return shared_.commands[turn_ & 1]; }

  SPECDEC_INLINE bool is_masked() const { return kOptions && args_.allowed.first.data; }

  // The tile's 32 words of the bitmask, one to a lane.
  SPECDEC_INLINE uint32_t load_mask(int tile) const {
    const int word = tile * kLanes + lane_id();
    return is_masked() && word * 32 < args_.target.first.size ? __ldcg(command().allowed + word)
                                                              : 0;
  }

  SPECDEC_INLINE bool can_skip(Cursor c) const {
    if constexpr (kFilters)
      return command().skip_below > -INFINITY &&
             shared_.stripe_stats[c.stripe()].stripe.max < command().skip_below;
    return false;
  }

  // `tile` holds the first tile.
  SPECDEC_INLINE void row_stats(Tile& tile) {
    const bool with_q = kWithQ && command().with_q;
    const char *p = command().p, *q = kWithQ ? command().q : nullptr;
    const auto row_of = [&](Cursor c) { return kWithQ && c.in_q ? q_at(q) : p_at(p); };
    const float p_scale = command().p_scale;
    uint32_t mask = load_mask(first_stripe_);
    if (!kFilters && turn_ > 0) {  // with filters this costs more in registers than it gains
      const Cursor second = after({first_stripe_, 0}, with_q);
      prefetch_tile(row_of(second), second.tile);
    }
    Boosts boosts{};
    if (command().draws) {
      boosts = {command().noise.lane_boost(lane_id()),
                kFilters ? command().noise.backup().lane_boost(lane_id()) : 0.f};
    }
    Summary share{};
    for (Cursor here{first_stripe_, 0};;) {
      const Cursor next = after(here, with_q);
      const bool last = next.tile == kPastTheEnd, in_q = kWithQ && here.in_q;
      const float scale = in_q ? command().q_scale : p_scale;
      tile.settle(row_of(here), here.tile);
      if (is_masked() && !in_q) tile.keep(places_allowed(mask));
      if (Traits::kDrawsChildren)
        tile.keep(places_without(command().without, here.tile, lane_id()));
      const float own_max = tile.max(), max = warp_max(own_max);
      // Not earlier: a warp that waits for one load waits for all that it has in flight.
      Tile ahead;
      if constexpr (Tile::kTwoFit) {
        ahead = {};
        if (!last) ahead.load(row_of(next), next.tile);
      }
      const bool argmax = kOptions ? command().argmax : scale == 0.f;
      Summary part{max, 0.f, argmax ? first_token_at(tile, max, here.tile) : 0, own_max};
      if (scale > 0.f && !(kOptions && max == -INFINITY)) part.mass = weigh_tile(tile, max, scale);
      if (!Tile::kTwoFit && !last) tile.load(row_of(next), next.tile);
      mask = load_mask(next.tile);
      share = here.starts_stripe() ? part : merge(share, part, scale);
      if (ends_stripe(next)) send<kFilters>(here, share, scale > 0.f, argmax, boosts);
      if (last) return;
      if constexpr (Tile::kTwoFit) tile = ahead;
      here = next;
    }
  }

  SPECDEC_INLINE void residual() {
    float boost = 0.f, mass = 0.f;
    for (Cursor here{first_stripe_, 0}; here.tile != kPastTheEnd;) {
      if (here.starts_stripe()) mass = 0.f;
      if (!can_skip(here)) mass += residual_of_tile(here.tile, boost);
      const Cursor next = after(here, false);
      if (ends_stripe(next)) send<false>(here, {0.f, mass, 0}, true, false, {boost, 0.f});
      here = next;
    }
  }

  // Works out `boost`, if it is still 0, while the loads are in flight.
  SPECDEC_INLINE float residual_of_tile(int tile, float& boost) const {
    using Half = typename Tile::Half;
    const Command& o = command();
    const ScaledRow p{p_at(o.p), o.p_scale, o.p_max, o.p_factor};
    ScaledRow q{q_at(o.q), o.q_scale, o.q_max, o.q_factor};
    if (!o.with_q) q.row.size = 0;
    float chains[4] = {};
#pragma unroll 1
    for (int first = 0; first < kLaneSize; first += Half::kCount) {
      Half p_part, q_part;
      p_part.load(p.row, tile, first);
      if constexpr (kWithQ) {
        if constexpr (kOptions && Half::kAnyRow) {
          args_.vocabulary_map.data ? q_part.gather(q.row, args_.vocabulary_map, tile, first)
                                    : q_part.load(q.row, tile, first);
        } else {
          q_part.load(q.row, tile, first);
        }
      }
      const uint32_t mask = load_mask(tile);
      if (boost == 0.f) boost = o.noise.lane_boost(lane_id());
      p_part.settle(p.row, tile);
      if (is_masked()) p_part.keep(places_allowed(mask) >> first);
      if (kFilters && o.cutoff.last_tie < (tile + 1) * kTileSize)
        p_part.keep(places_before_cut(p_part, token_at(tile, lane_id(), first), o.cutoff));
      if constexpr (kWithQ) {
        q_part.settle(q.row, tile);
        if (Traits::kSkipsSiblings && !o.without.is_empty()) {
          const uint32_t places = places_without(o.without, tile, lane_id()) >> first;
          p_part.keep(places), q_part.keep(places);
        }
      }
      const auto add = [&](auto weight_of) {
#pragma unroll
        for (int i = 0; i < Half::kCount; ++i) {
          const bool stays = !kFilters || p_part[i] >= o.cutoff.logit;
          chains[i % 4] += weight_of(stays ? p_part[i] : -INFINITY, i);
        }
      };
      if constexpr (kWithQ) {
        add([&](float logit, int i) { return residual_weight(p, logit, q, q_part[i]); });
      } else if (kOptions && o.entropy) {
        add([&](float logit, int) {
          return entropy_term(weight(logit, p.max, p.scale) * p.factor);
        });
      } else {
        add([&](float logit, int) { return weight(logit, p.max, p.scale) * p.factor; });
      }
    }
    return sum_values<4>([&](int i) { return chains[i]; });
  }

  SPECDEC_INLINE void histogram() {
    if constexpr (kFilters) {
      const Command& o = command();
      const Row row = p_at(o.p);
      const Keys keys(row.dtype);
      const KeyRange range = o.range;
      const float cutoff = o.cutoff.logit, max = o.p_max, scale = o.p_scale;
      for (Cursor here{first_stripe_, 0}; here.tile != kPastTheEnd; here = after(here, false)) {
        if (can_skip(here)) continue;
        Tile tile;
        tile.load(row, here.tile);
        const uint32_t mask = load_mask(here.tile);
        tile.settle(row, here.tile);
        if (is_masked()) tile.keep(places_allowed(mask));
        uint32_t places =
            fold_values<kLaneSize>([&](int i) { return tile[i] >= cutoff ? 1u << i : 0; },
                                   [](uint32_t a, uint32_t b) { return a | b; });
#pragma unroll 1
        while (places) {
          const int place = 31 - __clz(places);
          places ^= 1u << place;
          const float logit = tile.at(place);
          const int key = range.key_of(keys, token_at(here.tile, lane_id(), place), logit, cutoff);
          shared_.histogram.add(range, key, logit, max, scale);
        }
        __syncwarp();
      }
    }
  }

  template <bool kStripeStats>
  SPECDEC_INLINE void send(Cursor here, const Summary& share, bool weighs, bool argmax,
                           const Boosts& boosts) {
    Summary whole;
    if (argmax) {
      whole = across_lanes(share, kOptions && weighs, true);
    } else {
      const int lane = fastest_lane(share.mass * boosts.first);
      const int backup = kStripeStats ? fastest_lane(share.mass * boosts.backup) : 0;
      whole = {share.max, warp_sum(share.mass), Winners::pack(here.stripe(), lane, backup),
               kStripeStats ? warp_max(share.second < share.max ? share.second : -INFINITY) : 0.f};
    }
    shared_.exchange.broadcast(team_, command().round, here.in_q * kStripes + here.stripe(), whole);
  }

  // A bit for each of this lane's places, from the warp's words of a bitmask. A run is one byte.
  SPECDEC_INLINE static uint32_t places_allowed(uint32_t own_word) {
    uint32_t places = 0;
#pragma unroll
    for (int run = 0; run < kLaneSize / kRunSize; ++run) {
      const uint32_t word = __shfl_sync(kAllLanes, own_word, run * 8 + lane_id() / 4);
      places |= (word >> lane_id() % 4 * 8 & 0xff) << run * kRunSize;
    }
    return places;
  }

  // Clears the places of the tied tokens that a floor drops. `first_token` is that of place 0.
  template <class Part>
  SPECDEC_INLINE static uint32_t places_before_cut(const Part& part, int first_token,
                                                   Cutoff cutoff) {
    const int last = cutoff.last_tie - first_token;
    return fold_values<Part::kCount>(
        [&](int i) { return part[i] != cutoff.logit || token_at(0, 0, i) <= last ? 1u << i : 0; },
        [](uint32_t a, uint32_t b) { return a | b; });
  }

  const Batch& args_;
  SharedStorage<kFilters>& shared_;
  const Team team_;
  const int first_stripe_, stripe_step_;
  int turn_ = 0;
};

}  // namespace specdec::cuda
