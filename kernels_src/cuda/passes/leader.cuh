// The leader's side of a pass: the order, and from the stripes' summaries to the tally.
#pragma once

#include "cuda/passes/command.cuh"
#include "cuda/passes/summary.cuh"

namespace specdec::cuda {

// The `Passes` of rules/distributions.h, rules/filters/bounds.h and rules/filters/radix_select.h.
template <class Traits>
class Leader : public Traits {
 public:
  using Lanes = WarpLanes;
  static constexpr bool kWithQ = Traits::kTakesQ, kOptions = Traits::kOptions,
                        kFilters = Traits::kFilters;

  SPECDEC_INLINE Leader(const Batch& args, SharedStorage<kFilters>& shared, const Team& team,
                        bool looks_ahead)
      : shared_(shared),
        team_(team),
        size_(pass_size<kWithQ, kOptions>(args)),
        looks_ahead_(looks_ahead) {}

  SPECDEC_INLINE void start(const Pass& pass) {
    if (lane_id() == 0) write(pass, shared_.commands[turn_ & 1]);
    ++turn_;
    block_sync();
  }

  SPECDEC_INLINE Reductions finish(const Pass& pass) {
    float stripe_boosts[4] = {}, token_boost = 0.f;
    if (pass.draws) {
      const Noise noise = last_noise();
      const int lane = pinned_here(lane_id());
      noise.stripe_boosts(lane, stripe_boosts);
      token_boost = noise.token_boost(lane);
    }
    const bool two = kWithQ && pass.kind == Pass::kRowStats && pass.with_q;
    const int stripes = stripe_count(size_);
    summaries_ = shared_.exchange.template receive<Summary>(team_, round_++, stripes << two);

    const float scale = pass.p.scale;
    const auto draw = [&](const auto& table) -> Reductions {
      const int won = table.race(scale, stripe_boosts);
      const Entrant candidate = candidate_at(pass, won, 0);
      const float mass = table.mass(scale);
      return {
          {table.max(), mass, race_tokens(pass, table.max(), won, candidate, token_boost, false)},
          {}};
    };
    if (pass.kind == Pass::kResidual) return draw(Table<kStripes, false>(summaries_, stripes));

    const Table<kStripes> p(summaries_, stripes);
    if (pass.argmax)
      return {{p.max(), kOptions && scale > 0.f ? p.mass(scale) : 1.f, p.argmax()}, {}};
    if (!two) return draw(p);
    const Table<kStripes> q(summaries_ + kStripes, stripes);
    return {{p.max(), p.mass(scale), kNone}, {q.max(), q.mass(pass.q.scale), kNone}};
  }

  SPECDEC_INLINE void histogram(const Pass& pass) {
    start(pass);
    block_sync();
    shared_.histogram.total(pass, shared_.exchange, team_, round_);
  }

  SPECDEC_INLINE Amount down_to(int bin) const { return shared_.histogram.down_to(bin); }

  SPECDEC_INLINE void keep_stripe_stats(const Pass& stats, float max) {
#pragma unroll
    for (int i = 0; i < kStripes / kLanes; ++i) {
      const int stripe = i * kLanes + lane_id();
      const Summary s =
          stripe < stripe_count(size_) ? summaries_[stripe] : Summary{-INFINITY, 0.f, 0, -INFINITY};
      const float scale = stats.p.scale, mass = s.mass * weight(s.max, max, scale);
      shared_.stripe_stats[stripe] = {StripeStats::of(s.max, s.second, mass, max, scale), mass,
                                      s.index};
    }
  }

  template <class Value>
  SPECDEC_INLINE auto sum_stripes(Value value) const {
    const auto own = [&](int i) {
      return value(shared_.stripe_stats[i * kLanes + lane_id()].stripe);
    };
    return warp_sum((own(0) + own(1)) + (own(2) + own(3)));
  }

  SPECDEC_INLINE int backup_draw(const Pass& stats, float max, float dropped) const {
    const Noise noise = last_noise().backup();
    float boosts[4];
    const int lane = pinned_here(lane_id());
    noise.stripe_boosts(lane, boosts);
    ArgMax fastest;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto& entry = shared_.stripe_stats[i * kLanes + lane_id()];
      fastest.enter(Winners::backup(entry.winners),
                    entry.stripe.max > dropped ? entry.mass * boosts[i] : 0.f);
    }
    const int won = fastest.warp_winner();
    const Entrant candidate = candidate_at(stats, won, 0);
    return race_tokens(stats, max, won, candidate, noise.token_boost(lane), true);
  }

  // For what the team's leaders may find to differ, and have to agree on to stay in step.
  SPECDEC_INLINE bool holds_in_every_block(bool holds_here) {
    if (team_.size == 1) return holds_here;
    shared_.exchange.broadcast(team_, round_, team_.rank, uint4{holds_here});
    const uint4* votes = shared_.exchange.template receive<uint4>(team_, round_++, team_.size);
    return __all_sync(kAllLanes, lane_id() >= team_.size || votes[lane_id()].x);
  }

  SPECDEC_INLINE void dismiss_readers() {
    if (lane_id() == 0) shared_.commands[turn_ & 1].kind = Pass::kEnd;
    block_sync();
  }

 private:
  // Read back from the order, or the compiler would work on it early, and hold that in registers.
  SPECDEC_INLINE Noise last_noise() const { return shared_.commands[~turn_ & 1].noise; }

  SPECDEC_INLINE void write(const Pass& pass, Command& command) const {
    const ScaledRow &p = pass.p, &q = pass.q;
    command.p = p.row.data, command.p_scale = p.scale, command.kind = pass.kind;
    command.with_q = pass.with_q, command.draws = pass.draws, command.argmax = pass.argmax;
    command.likely_next = looks_ahead_ ? pass.likely_next : 0;
    command.round = round_, command.noise = pass.noise;
    if (kWithQ) command.q = q.row.data, command.q_scale = q.scale;
    if (kOptions) command.allowed = p.allowed;
    if (Traits::kSkipsSiblings) command.without = pass.without;
    if (pass.kind == Pass::kRowStats) return;
    command.p_max = p.max, command.p_factor = p.factor, command.q_max = q.max,
    command.q_factor = q.factor;
    if (!kFilters) return;
    command.cutoff = pass.cutoff,
    command.skip_below = pass.has_stripe_stats ? pass.cutoff.logit : -INFINITY;
    if (kOptions && pass.kind == Pass::kResidual) command.entropy = pass.entropy;
    if (pass.kind == Pass::kHistogram) command.range = pass.range;
  }

  // The tokens of the lane that won are read again, here one to a lane and a tile at a time.
  struct Entrant {
    int token;
    uint32_t p_bits, q_bits;
  };

  SPECDEC_INLINE static int tile_of(int won, int turn) {
    return uint32_t(won) / kLanes % kStripes + turn * kStripes;
  }

  SPECDEC_INLINE static Entrant candidate_at(const Pass& pass, int won, int turn) {
    const int token = won < 0 ? kNone : token_at(tile_of(won, turn), won & kLanes - 1, lane_id());
    const bool with_q = kWithQ && pass.kind == Pass::kResidual;
    return {token, pass.p.load(token), with_q ? pass.q.load(pass.with_q ? token : kNone) : 0};
  }

  SPECDEC_INLINE int race_tokens(const Pass& pass, float max, int won, Entrant candidate,
                                 float boost, bool backup) const {
    ArgMax fastest;
#pragma unroll 1
    for (int turn = 1;; ++turn) {
      const float p = pass.p.row.decode(candidate.p_bits);
      const float q = kWithQ ? pass.q.row.decode(candidate.q_bits) : -INFINITY;
      const float own = pass.kind == Pass::kResidual ? residual_weight(pass, candidate.token, p, q)
                                                     : weight(p, max, pass.p.scale);
      const bool barred =
          Traits::kSkipsSiblings &&
          !(places_without(pass.without, tile_of(won, turn - 1), won & kLanes - 1) >> lane_id() &
            1);
      fastest.enter(candidate.token, barred ? 0.f : own * boost);
      if (turn * kStripes * kTileSize >= size_) return fastest.warp_winner();
      candidate = candidate_at(pass, won, turn);
      boost =
          (backup ? last_noise().backup() : last_noise()).token_boost(turn * kLaneSize + lane_id());
    }
  }

  SharedStorage<kFilters>& shared_;
  const Team team_;
  const int size_;
  const bool looks_ahead_;
  const Summary* summaries_ = nullptr;
  int turn_ = 0, round_ = 0;
};

}  // namespace specdec::cuda
