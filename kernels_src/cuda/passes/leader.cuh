// The leader's side of a pass: it commands the readers, and reduces their summaries.
#pragma once

#include "cuda/passes/command.cuh"
#include "cuda/passes/summary.cuh"
#include "cuda/passes/team_list.cuh"
#include "cuda/tiles/edited_tile.cuh"
#include "rules/draft_list.h"

namespace specdec::cuda {

// The `Passes` of rules/distributions.h and rules/filters.
template <class Tile, class Traits>
class Leader : public Traits {
 public:
  using Lanes = WarpLanes;
  static constexpr bool kWithQ = Traits::kTakesQ, kFilters = Traits::kFilters;
  static constexpr bool kMapsVocabulary = Tile::kAnyRow;

  SPECDEC_INLINE Leader(const Batch& batch, SharedStorage<kFilters>& shared)
      : shared_(shared), size_(pass_size<Traits>(batch)) {}

  SPECDEC_INLINE static Row as_compiled(const Row& row) { return Tile::as_compiled(row); }

  SPECDEC_INLINE static const Edits& edits() { return shared_edits(); }

  SPECDEC_INLINE static DraftList& draft_list() {
    __shared__ DraftList list;
    return list;
  }

  // A block that works alone reads whole rows by itself, and gets the same bits as its team would.
  SPECDEC_INLINE void work_alone(bool alone) { is_alone_ = alone; }

  // The readers assume that the first pass opens the team's first node, unless this is called.
  SPECDEC_INLINE void discard_preloaded_tiles() { turn_ = 2; }

  // A hint for the next pass: the row this many after it is likely to follow. Only a greedy pass is
  // light enough to gain from prefetching it.
  SPECDEC_INLINE void expect_rows_ahead(int rows) { rows_ahead_ = rows; }

  SPECDEC_INLINE void start(const Pass& pass) {
    Command& command = shared_.commands[turn_ & 1];
    if (pass.kind != Pass::kRowStats) choose_stripes(pass, command);
    if (lane_id() == 0) write(pass, command);
    ++turn_;
    block_sync();
  }

  // Begins the argmax of this block's part of a row. It has to be the first pass.
  SPECDEC_INLINE void start_part(const char* row, const char* allowed) {
    Command& command = shared_.commands[turn_++];
    if (lane_id() == 0) {
      command.kind = Pass::kPart, command.p = row;
      command.allowed = reinterpret_cast<const uint32_t*>(allowed);
    }
    block_sync();
  }

  // The maximum is -inf for a part without a possible token, and NaN for one that holds a NaN.
  SPECDEC_INLINE Reduction finish_part() {
    const int readers = blockDim.x / kLanes - 1;
    const Table<kLanes> shares(
        shared_.exchange.template receive<Summary>(Team::of_one(), 0, readers), readers);
    return {shares.max(), 1.f, shares.argmax()};
  }

  SPECDEC_INLINE Reductions finish(const Pass& pass) {
    float stripe_boosts[4] = {}, token_boost = 0.f;
    const bool has_list =
        Traits::kTakesLists && pass.kind == Pass::kRowStats && pass.listed.ids.data;
    if (pass.draws || has_list) {
      const Noise noise = last_noise();
      const int lane = lane_here();
      noise.stripe_boosts(lane, stripe_boosts);
      token_boost = noise.token_boost(lane);
    }
    const bool two = has_list || (kWithQ && pass.kind == Pass::kRowStats && pass.with_q);
    const int stripes = stripe_count(size_);
    summaries_ = shared_.exchange.template receive<Summary>(team(), round(), stripes << two);
    round_ += !is_alone_;

    const float scale = pass.p.scale;
    const auto draw = [&](const auto& table) -> Reductions {
      if (Traits::kSurveys) return {{table.max(), uniform(table.mass(scale)), kNone}, {}};
      const int won = table.race(scale, stripe_boosts);
      const Entrant first = entrant_at(pass, won, 0);
      const float mass = uniform(table.mass(scale));
      return {{table.max(), mass, race_tokens(pass, table.max(), won, first, token_boost, false)},
              {}};
    };
    if (pass.kind == Pass::kResidual) return draw(HeldTable<false>(summaries_, stripes));

    const HeldTable<true> p(summaries_, stripes);
    if (pass.argmax) return {{p.max(), scale > 0.f ? uniform(p.mass(scale)) : 1.f, p.argmax()}, {}};
    if (Traits::kTakesLists && (has_list || !two)) {
      const Reduction whole{p.max(), uniform(p.mass(scale)), kNone};
      const int token = draw(HeldTable<true>(summaries_ + has_list * kStripes, stripes)).p.token;
      return {{whole.max, whole.mass, has_list ? kNone : token}, {0.f, 0.f, token}};
    }
    if (!two) return draw(p);
    const HeldTable<true> q(summaries_ + kStripes, stripes);
    return {{p.max(), uniform(p.mass(scale)), kNone},
            {q.max(), uniform(q.mass(pass.q.scale)), kNone}};
  }

  // Finishes a kRowStats pass that draws nothing, from the summaries that were noted in an earlier
  // one.
  SPECDEC_INLINE Reduction finish_from(const Summary* notes, float scale) {
    const HeldTable<true> p(summaries_ = notes, stripe_count(size_));
    return {p.max(), uniform(p.mass(scale)), kNone};
  }

  SPECDEC_INLINE Tally survey(const Pass& pass, const Survey& wanted) {
    WarpLanes::store(shared_list().survey, wanted);
    start(pass);
    return shared_list().sort(team());
  }

  SPECDEC_INLINE static Shortlist& shortlist() { return shared_list(); }

  SPECDEC_INLINE void histogram(const Pass& pass) {
    start(pass);
    block_sync();
    shared_.histogram.total(pass, shared_.exchange, team(), round_);
  }

  SPECDEC_INLINE Amount down_to(int bin) const { return shared_.histogram.down_to(bin); }

  SPECDEC_INLINE void keep_stripe_stats(const Pass& stats, float max) {
#pragma unroll
    for (int i = 0; i < kStripes / kLanes; ++i) {
      const int stripe = i * kLanes + lane_here();
      const Summary s =
          stripe < stripe_count(size_) ? summaries_[stripe] : Summary{-INFINITY, 0.f, 0, -INFINITY};
      const float scale = stats.p.scale, mass = s.mass * weight(s.max, max, scale);
      shared_.stripe_stats[stripe] = {StripeStats::of(s.max, s.second, mass, max, scale), mass,
                                      s.index};
    }
    __syncwarp();
  }

  template <class Value>
  SPECDEC_INLINE auto sum_stripes(Value value) const {
    const auto own = [&](int i) {
      return value(shared_.stripe_stats[i * kLanes + lane_here()].stripe);
    };
    const auto sum = warp_sum((own(0) + own(1)) + (own(2) + own(3)));
    return std::is_integral_v<decltype(sum)> ? sum : uniform(sum);
  }

  SPECDEC_INLINE int backup_draw(const Pass& stats, float max, float dropped) {
    const Noise noise = last_noise().backup();
    float boosts[4];
    const int lane = lane_here();
    noise.stripe_boosts(lane, boosts);
    ArgMax fastest;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto& entry = shared_.stripe_stats[i * kLanes + lane_here()];
      fastest.enter(Winners::backup(entry.winners),
                    entry.stripe.max > dropped ? entry.mass * boosts[i] : 0.f);
    }
    const int won = fastest.warp_winner();
    const Entrant entrant = entrant_at(stats, won, 0);
    return race_tokens(stats, max, won, entrant, noise.token_boost(lane), true);
  }

  // Editing a logit is slow, so the edited logit that the draw has computed is reused.
  SPECDEC_INLINE float drawn_logit(const ScaledRow& p, int token) const {
    return Traits::kEdits ? drawn_logit_ : p.logit(token);
  }

  SPECDEC_INLINE void dismiss_readers() {
    if (lane_id() == 0) shared_.commands[turn_ & 1].kind = Pass::kEnd;
    block_sync();
  }

 private:
  template <bool kScaled>
  using HeldTable = Table<kStripes, kScaled, true>;

  // Read back from the command, or the compiler would work on it early, and hold that in registers.
  SPECDEC_INLINE Noise last_noise() const { return shared_.commands[~turn_ & 1].noise; }

  SPECDEC_INLINE Team team() const { return is_alone_ ? Team::of_one() : Team(); }

  // Meanwhile the other blocks may send their messages of the next round, so a block that works
  // alone uses the table of the round after that.
  SPECDEC_INLINE int round() const { return round_ + is_alone_; }

  SPECDEC_INLINE void write(const Pass& pass, Command& command) const {
    const ScaledRow &p = pass.p, &q = pass.q;
    command.p = p.row.data, command.p_scale = p.scale, command.kind = pass.kind;
    command.with_q = pass.with_q, command.draws = pass.draws, command.argmax = pass.argmax;
    command.round = round(), command.team_size = team().size, command.rank = team().rank;
    command.is_preloaded = turn_ == 0, command.rows_ahead = pass.argmax ? rows_ahead_ : 0;
    command.allowed = p.allowed, command.mending = p.mending;
    if (pass.kind != Pass::kHistogram) command.noise = pass.noise;
    if (kWithQ) command.q = q.row.data, command.q_scale = q.scale;
    if (Traits::kSkipsSiblings) command.without = pass.without;
    if (Traits::kTakesLists) command.listed = pass.listed.ids.data;
    if (Traits::kEdits) command.edited_node = p.edits ? p.node : kNone;
    if (Traits::kTakesNotes)
      command.notes = reinterpret_cast<Summary*>(pass.notes),
      command.has_raw_notes = pass.has_raw_notes;
    if (pass.kind == Pass::kRowStats) return;
    command.p_max = p.max, command.p_factor = p.factor;
    command.q_max = q.max, command.q_factor = q.factor;
    if (!kFilters) return;
    command.cutoff = pass.cutoff;
    if (pass.kind == Pass::kResidual) command.entropy = pass.entropy;
    if (pass.kind == Pass::kHistogram) command.range = pass.range;
  }

  // Leaves out the stripes that cannot change the result.
  SPECDEC_INLINE void choose_stripes(const Pass& pass, Command& command) const {
    bool matters[4] = {true, true, true, true};
    if constexpr (kFilters) {
      if (pass.has_stripe_stats && pass.cutoff.logit > -INFINITY) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int stripe = i * kLanes + lane_here();
          matters[i] = pass.cutoff.may_keep_some(stripe, shared_.stripe_stats[stripe].stripe.max);
        }
      }
    }
    // A row of q that numbers its tokens differently has other tokens in its stripes.
    const bool is_mapped = kMapsVocabulary && pass.q.vocabulary_map.data;
    if (kWithQ && pass.wants_only_token && !is_mapped) find_possible_winners(pass, matters);
    int count = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t bits = __ballot_sync(kAllLanes, matters[i]);
      if (pass.kind == Pass::kResidual) {
        if (lane_id() == 0) command.stripes[i] = bits;
        continue;
      }
      const int lane = lane_here();
      if (matters[i]) command.wanted[count + __popc(bits & (1u << lane) - 1)] = i * kLanes + lane;
      count += __popc(bits);
    }
    if (pass.kind != Pass::kResidual && lane_id() == 0) command.wanted_count = count;
  }

  // Branch and bound. A stripe's share of max(p - q, 0) is at least its mass of p less its mass of
  // q, and at most its mass of p. The pass that opened the node has left both, so it is known that
  // most stripes cannot win the race.
  SPECDEC_INLINE void find_possible_winners(const Pass& pass, bool (&may_win)[4]) const {
    constexpr float kMargin = 1.001f, kLeastReliable = 1e-20f;  // these outweigh rounding
    float boosts[4], fastest[4], assured = 0.f;
    pass.noise.stripe_boosts(lane_here(), boosts);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int stripe = i * kLanes + lane_here();
      const auto mass_of = [&](const ScaledRow& row, const Summary& s) {
        return stripe < stripe_count(size_)
                   ? s.mass * weight(s.max, row.max, row.scale) * row.factor
                   : 0.f;
      };
      const float p = mass_of(pass.p, summaries_[stripe]),
                  q = mass_of(pass.q, summaries_[kStripes + stripe]);
      fastest[i] = p * kMargin * boosts[i];
      assured = fmaxf(assured, (p * (1 / kMargin) - q * kMargin) * boosts[i]);
    }
    assured = warp_max(assured);
#pragma unroll
    for (int i = 0; i < 4; ++i) may_win[i] = fastest[i] >= assured || assured < kLeastReliable;
  }

  // The tokens of the lane that won are read again, here one to a lane and a tile at a time.
  struct Entrant {
    int token;
    uint32_t p_bits, q_bits;
    SeenList seen;  // with edits
  };

  SPECDEC_INLINE static int tile_of(int won, int turn) {
    return uint32_t(won) / kLanes % kStripes + turn * kStripes;
  }

  SPECDEC_INLINE static Entrant entrant_at(const Pass& pass, int won, int turn) {
    const int token = won < 0 ? kNone : token_at(tile_of(won, turn), won & kLanes - 1, lane_here());
    const bool with_q = kWithQ && pass.kind == Pass::kResidual;
    Entrant entrant{
        token, pass.p.load(token), with_q ? pass.q.load(pass.with_q ? token : kNone) : 0, {}};
    if constexpr (Traits::kEdits) entrant.seen.load(edits().history(), tile_of(won, turn));
    return entrant;
  }

  // The tile's entries are in the cache, as the readers have just had them, and the index is not.
  SPECDEC_INLINE static float logit_of(const ScaledRow& p, const Entrant& entrant, int tile,
                                       int lane) {
    float logit = p.row.decode(entrant.p_bits);
    if constexpr (Traits::kEdits) {
      __shared__ uint32_t room[kLanes];
      if (p.edits)
        logit = edits().apply(p.node, entrant.token,
                              entrant.seen.spread(edits().history(), tile, lane, room), logit);
    }
    return p.mending.apply(logit);
  }

  SPECDEC_INLINE int race_tokens(const Pass& pass, float max, int won, Entrant entrant, float boost,
                                 bool backup) {
    ArgMax fastest;
    float logit = -INFINITY;  // of this lane's fastest
#pragma unroll 1
    for (int turn = 1;; ++turn) {
      const int tile = tile_of(won, turn - 1), lane = won & kLanes - 1;
      const float p = logit_of(pass.p, entrant, tile, lane);
      const float q = kWithQ ? pass.q.row.decode(entrant.q_bits) : -INFINITY;
      const float own = pass.kind == Pass::kResidual ? residual_weight(pass, entrant.token, p, q)
                                                     : weight(p, max, pass.p.scale);
      uint32_t places = ~0u;
      if (Traits::kSkipsSiblings) places &= places_without(pass.without, tile, lane);
      if (Traits::kTakesLists && !backup) places &= places_without(pass.listed, tile, lane);
      fastest.enter(entrant.token, places == ~0u || places >> lane_here() & 1 ? own * boost : 0.f);
      if (fastest.index == entrant.token) logit = p;
      if (turn * kStripes * kTileSize >= size_) {
        const int winner = fastest.warp_winner();
        if (Traits::kEdits) drawn_logit_ = uniform(fastest.index == winner ? logit : 0.f);
        return winner;
      }
      entrant = entrant_at(pass, won, turn);
      boost = (backup ? last_noise().backup() : last_noise())
                  .token_boost(turn * kLaneSize + lane_here());
    }
  }

  SharedStorage<kFilters>& shared_;
  const int size_;
  const Summary* summaries_ = nullptr;
  int turn_ = 0, round_ = 0, rows_ahead_ = 0;
  float drawn_logit_ = 0.f;
  bool is_alone_ = false;
};

}  // namespace specdec::cuda
