// The readers' side of a pass: from tiles to one summary per stripe.
#pragma once

#include "cuda/passes/command.cuh"
#include "cuda/passes/summary.cuh"
#include "cuda/passes/team_list.cuh"
#include "cuda/tiles/edited_tile.cuh"

namespace specdec::cuda {

// The rows of a team's first node, as far as they are known without the leader. Any may be null.
struct FirstRows {
  const char *p, *q, *allowed;
  int64_t slot;  // with `kEdits`
};

template <class Tile, class Traits>
class Reader {
 public:
  static constexpr bool kWithQ = Traits::kTakesQ, kFilters = Traits::kFilters;

  // `batch` gives the form of the rows, and commands say where they are. In a call with edits,
  // `staging` has room for a tile of floats for each reader.
  SPECDEC_INLINE Reader(const Batch& batch, SharedStorage<kFilters>& shared, float* staging)
      : batch_(batch), shared_(shared), staging_(staging) {
    join(Team());
  }

  // `histories` is the table of all slots.
  SPECDEC_INLINE void serve(const FirstRows& first, const History& histories) {
    Tile tile{};
    Extras extras{};
    if (first.p)
      start_reading(first, histories.tiles ? histories.of_slot(first.slot) : History{}, tile,
                    extras);
    for (;; ++turn_) {
      block_sync();
      const Brief brief = bit_cast<Brief>(*reinterpret_cast<const uint4*>(&command()));
      const Pass::Kind kind = brief.kind;
      if (kind == Pass::kEnd) return;
      join({brief.team_size, brief.rank});
      if (first_stripe_ >= stripe_count(size())) {
        // There are more warps than stripes.
      } else if ((kWithQ || kFilters) && kind == Pass::kResidual) {
        residual();
      } else if (kFilters && kind == Pass::kHistogram) {
        histogram();
      } else if (Traits::kLists && kind == Pass::kTop) {
        survey();
      } else {
        if (!brief.is_preloaded) start_reading(rows_of_command(), history(), tile, extras);
        row_stats(brief, tile, extras);
      }
      tile = {}, extras = {};
      if (kFilters && command().kind == Pass::kHistogram) {
        block_sync();
      } else if (Traits::kLists && kind == Pass::kTop) {
        if constexpr (Traits::kLists) shared_list().sort(team());
      } else {
        shared_.exchange.leave(team());
      }
    }
  }

 private:
  static constexpr int kPastTheEnd = kMaxVocabulary / kTileSize;

  struct Boosts {
    float first, backup;
  };

  // What is loaded with a tile of p.
  struct Extras {
    uint32_t mask;
    SeenList seen;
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
    return Tile::as_compiled(row);
  }

  SPECDEC_INLINE Row p_at(const char* data) const { return at(batch_.target.first, data); }
  SPECDEC_INLINE Row q_at(const char* data) const { return at(batch_.draft.first, data); }
  SPECDEC_INLINE int size() const { return pass_size<Traits>(batch_); }
  SPECDEC_INLINE const Command& command() const { return shared_.commands[turn_ & 1]; }
  SPECDEC_INLINE Team team() const { return {command().team_size, command().rank}; }
  SPECDEC_INLINE bool is_masked() const { return batch_.allowed.first.data; }

  SPECDEC_INLINE void join(const Team& team) {
    first_stripe_ = team.rank + team.size * (warp_id() - 1);
    stripe_step_ = team.size * (blockDim.x / kLanes - 1);
  }

  SPECDEC_INLINE FirstRows rows_of_command() const {
    const Command& c = command();
    return {c.p, kWithQ && c.with_q ? c.q : nullptr, reinterpret_cast<const char*>(c.allowed)};
  }

  // The tile's 32 words of the bitmask. Each four lanes get the four words that hold their runs.
  SPECDEC_INLINE uint32_t load_mask(const void* allowed, int tile) const {
    const uint32_t lane = lane_here();
    const int word = tile * kLanes + lane % 4 * 8 + lane / 4;
    return word * 32 < batch_.target.first.size
               ? __ldcg(static_cast<const uint32_t*>(allowed) + word)
               : 0;
  }

  SPECDEC_INLINE bool is_edited() const {
    if constexpr (Traits::kEdits) return command().edited_node != kNone;
    return false;
  }

  SPECDEC_INLINE History history() const {
    if constexpr (Traits::kEdits) return shared_edits().history();
    return {};
  }

  SPECDEC_INLINE void load_extras(const void* allowed, const History& history, int tile,
                                  Extras& extras) const {
    if (is_masked()) extras.mask = load_mask(allowed, tile);
    if (Traits::kEdits) extras.seen.load(history, tile);
  }

  // The logits of a settled tile, or of a part of it, in a form that `edit` can change.
  template <class Part>
  SPECDEC_INLINE static decltype(auto) editable(Part& part) {
    if constexpr (Traits::kEdits) {
      return EditedTile<Part::kCount>(part);
    } else {
      return part;
    }
  }

  template <class Logits>
  SPECDEC_INLINE void edit(Logits& logits, int tile, SeenList seen, int first_place = 0) const {
    if constexpr (Traits::kEdits) {
      const Staging own{staging_ + (warp_id() - 1) * kTileSize};
      if (is_edited()) logits.edit(command().edited_node, tile, first_place, seen, own);
    }
  }

  SPECDEC_INLINE bool is_wanted(uint32_t stripe) const {
    return command().stripes[stripe / kLanes] >> stripe % kLanes & 1;
  }

  SPECDEC_INLINE static void prefetch(const Row& row, int tile) {
    if (!Tile::kAnyRow) prefetch_in_bulk(row, tile);
  }

  SPECDEC_INLINE void start_reading(const FirstRows& rows, const History& history, Tile& tile,
                                    Extras& extras) const {
    tile.load(p_at(rows.p), first_stripe_);
    load_extras(rows.allowed, history, first_stripe_, extras);
    // With a reader for every stripe, the batch is small, and latency is all that counts.
    if (stripe_step_ < stripe_count(size())) return;
    prefetch(p_at(rows.p), first_stripe_ + kStripes);
    if (kWithQ && rows.q) prefetch(q_at(rows.q), first_stripe_);
  }

  // `tile` and `extras` hold those of the first tile.
  SPECDEC_INLINE void row_stats(const Brief& brief, Tile& tile, Extras extras) {
    const bool with_q = kWithQ && brief.with_q, argmax = brief.argmax;
    const char *p = command().p, *q = kWithQ ? command().q : nullptr;
    const auto row_of = [&](Cursor c) { return kWithQ && c.in_q ? q_at(q) : p_at(p); };
    const float p_scale = brief.p_scale;
    Boosts boosts{};
    if (brief.draws) {
      boosts = {command().noise.lane_boost(lane_here()),
                kFilters ? command().noise.backup().lane_boost(lane_here()) : 0.f};
    }
    Summary share{}, raw_share{};
    for (Cursor here{first_stripe_, 0};;) {
      const Cursor next = after(here, with_q);
      const bool last = next.tile == kPastTheEnd, in_q = kWithQ && here.in_q;
      const float scale = in_q ? command().q_scale : p_scale;
      tile.settle(row_of(here), here.tile);
      if (is_masked() && !in_q) tile.keep(places_allowed(extras.mask));
      if (Traits::kDrawsChildren)
        tile.keep(places_without(command().without, here.tile, lane_id()));
      // The next loads start only once this tile has come, as a warp that waits for one load waits
      // for all in flight.
      const auto load_next = [&](Tile& into) {
        into.load(row_of(next), next.tile);
        if (!(kWithQ && next.in_q)) load_extras(command().allowed, history(), next.tile, extras);
      };
      auto&& logits = editable(tile);
      if constexpr (Traits::kEdits) {
        const SeenList seen = extras.seen;
        if (Tile::kTwoFit && !last) load_next(tile);
        if (!in_q && takes_raw_notes()) add_raw(logits, here, raw_share);
        if (!in_q) edit(logits, here.tile, seen);
      }
      const float own_max = logits.max(), max = warp_max(own_max);
      constexpr bool kLoadsAhead = Tile::kTwoFit && !Traits::kEdits;
      Tile ahead;
      if constexpr (kLoadsAhead) {
        ahead = {};
        if (!last) load_next(ahead);
      }
      Summary part{max, 0.f, argmax ? first_token_at(logits, max, here.tile) : 0, own_max};
      if (scale > 0.f && max != -INFINITY) part.mass = weigh_tile(logits, max, scale);
      if (!Tile::kTwoFit && !last) load_next(tile);
      share = here.starts_stripe() ? part : merge(share, part, scale);
      if (ends_stripe(next)) {
        send<kFilters>(here, share, scale > 0.f, argmax, boosts);
        if (!in_q) take_note(here, takes_raw_notes() ? Summary(raw_share) : Summary(share));
      }
      if (last) break;
      if constexpr (kLoadsAhead) tile = ahead;
      here = next;
    }
    if (const int rows = command().rows_ahead)
      prefetch(p_at(command().p + rows * batch_.target.row_stride), first_stripe_);
  }

  SPECDEC_INLINE bool takes_raw_notes() const {
    return Traits::kTakesNotes && command().has_raw_notes;
  }

  template <class Logits>
  SPECDEC_INLINE static void add_raw(const Logits& logits, Cursor here, Summary& share) {
    const float own_max = logits.max(), max = warp_max(own_max);
    const Summary part{max, weigh_tile(logits, max, kLog2E), 0, own_max};
    share = here.starts_stripe() ? part : merge(share, part, kLog2E);
  }

  SPECDEC_INLINE void take_note(Cursor here, const Summary& share) const {
    if (!Traits::kTakesNotes || !command().notes) return;
    const Summary whole{share.max, warp_sum(share.mass), 0, second_largest(share)};
    // After one store to a generic address, ptxas takes no generic load for uniform.
    if (lane_id() == 0)
      __stcg(reinterpret_cast<uint4*>(command().notes + here.stripe()), bit_cast<uint4>(whole));
  }

  SPECDEC_INLINE void residual() {
    float boost = 0.f;
    for (int stripe = first_stripe_; stripe < stripe_count(size()); stripe += stripe_step_) {
      if (!is_wanted(stripe)) {
        shared_.exchange.broadcast(team(), command().round, stripe, Summary{});
        continue;
      }
      float mass = 0.f;
#pragma unroll 1
      for (int tile = stripe; tile * kTileSize < size(); tile += kStripes)
        mass += residual_of_tile(tile, boost);
      send<false>({stripe, 0}, {0.f, mass, 0}, true, false, {boost, 0.f});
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
      Half p_stored, q_part;
      p_stored.load(p.row, tile, first);
      if constexpr (kWithQ) {
        if constexpr (Half::kAnyRow) {
          batch_.vocabulary_map.data ? q_part.gather(q.row, batch_.vocabulary_map, tile, first)
                                     : q_part.load(q.row, tile, first);
        } else {
          q_part.load(q.row, tile, first);
        }
      }
      Extras extras{};
      load_extras(o.allowed, history(), tile, extras);
      if (boost == 0.f) boost = o.noise.lane_boost(lane_here());
      p_stored.settle(p.row, tile);
      if (is_masked()) p_stored.keep(places_allowed(extras.mask) >> first);
      auto&& p_part = editable(p_stored);
      edit(p_part, tile, extras.seen, first);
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
      if (Traits::kAnyRule && Traits::kTakesFixed && o.entropy) {
        add([&](float logit, int) {
          return entropy_term(weight(logit, p.max, p.scale) * p.factor);
        });
      } else if constexpr (kWithQ) {
        add([&](float logit, int i) { return residual_weight(p, logit, q, q_part[i]); });
      } else {
        add([&](float logit, int) { return weight(logit, p.max, p.scale) * p.factor; });
      }
    }
    return sum_values<4>([&](int i) { return chains[i]; });
  }

  // Calls `action(tile, logits)` for this warp's share of the tiles of p that the pass wants.
  template <class Action>
  SPECDEC_INLINE void each_wanted_tile(Action action) const {
    const Command& o = command();
    const Row row = p_at(o.p);
#pragma unroll 1
    for (int i = first_stripe_; i < o.wanted_count; i += stripe_step_) {
      if (i + stripe_step_ < o.wanted_count) prefetch(row, o.wanted[i + stripe_step_]);
#pragma unroll 1
      for (int index = o.wanted[i]; index * kTileSize < size(); index += kStripes) {
        Tile tile;
        Extras extras{};
        tile.load(row, index);
        load_extras(o.allowed, history(), index, extras);
        tile.settle(row, index);
        if (is_masked()) tile.keep(places_allowed(extras.mask));
        auto&& logits = editable(tile);
        edit(logits, index, extras.seen);
        action(index, logits);
      }
    }
  }

  // A bit for each place whose logit is at least `bound`.
  template <class Logits>
  SPECDEC_INLINE static uint32_t places_from(float bound, const Logits& logits) {
    return fold_values<kLaneSize>([&](int i) { return logits[i] >= bound ? 1u << i : 0; },
                                  [](uint32_t a, uint32_t b) { return a | b; });
  }

  SPECDEC_INLINE void histogram() {
    if constexpr (kFilters) {
      const Command& o = command();
      const Keys keys(is_edited() ? Dtype::kFloat32 : p_at(o.p).dtype);
      const KeyRange range = o.range;
      const float cutoff = o.cutoff.logit, max = o.p_max, scale = o.p_scale;
      each_wanted_tile([&](int tile, const auto& logits) {
        uint32_t places = places_from(cutoff, logits);
#pragma unroll 1
        for (int most = __reduce_max_sync(kAllLanes, __popc(places)); most > 0; --most) {
          if (!places) continue;
          const int place = 31 - __clz(places);
          places ^= 1u << place;
          const float logit = logits.at(place);
          const int key = range.key_of(keys, token_at(tile, lane_id(), place), logit, cutoff);
          shared_.histogram.add(range, key, logit, max, scale);
        }
        __syncwarp();
      });
    }
  }

  SPECDEC_INLINE void survey() {
    if constexpr (Traits::kLists) {
      TeamList& list = shared_list();
      const Survey wanted = list.survey;
      int listed = 0, counted = 0;
      each_wanted_tile([&](int tile, const auto& logits) {
        const int first_token = token_at(tile, lane_id(), 0);
        const auto kept_by = [&](Cutoff cutoff) {
          const uint32_t places = places_from(cutoff.logit, logits);
          const bool splits_ties = cutoff.last_tie < (tile + 1) * kTileSize;
          return splits_ties ? places & places_before_cut(logits, first_token, cutoff) : places;
        };
        const uint32_t places = kept_by(wanted.listed);
        list.append(team(), places, [&](int place) {
          return Candidate{first_token + token_at(0, 0, place), logits.at(place)};
        });
        listed += __popc(places);
        if (Traits::kDescribes) counted += __popc(kept_by(wanted.counted));
      });
      list.add_to_tally(team(), {warp_sum(listed), warp_sum(counted)});
    }
  }

  template <bool kStripeStats>
  SPECDEC_INLINE void send(Cursor here, const Summary& share, bool weighs, bool argmax,
                           const Boosts& boosts) {
    Summary whole;
    if (argmax) {
      whole = across_lanes(share, weighs, true);
    } else {
      const int lane = fastest_lane(share.mass * boosts.first);
      const int backup = kStripeStats ? fastest_lane(share.mass * boosts.backup) : 0;
      whole = {share.max, warp_sum(share.mass), Winners::pack(here.stripe(), lane, backup),
               kStripeStats ? second_largest(share) : 0.f};
    }
    shared_.exchange.broadcast(team(), command().round, here.in_q * kStripes + here.stripe(),
                               whole);
  }

  // A bit for each of this lane's places. A run is one byte of the bitmask, so each four lanes
  // transpose the bytes of the words that `load_mask` gave them.
  SPECDEC_INLINE static uint32_t places_allowed(uint32_t word) {
    const int lane = lane_here();
    word = __byte_perm(word, __shfl_xor_sync(kAllLanes, word, 1), lane & 1 ? 0x3715 : 0x6240);
    return __byte_perm(word, __shfl_xor_sync(kAllLanes, word, 2), lane & 2 ? 0x3276 : 0x5410);
  }

  // Clears the places of the tied tokens that a cutoff drops. `first_token` is that of place 0.
  template <class Part>
  SPECDEC_INLINE static uint32_t places_before_cut(const Part& part, int first_token,
                                                   Cutoff cutoff) {
    const int last = cutoff.last_tie - first_token;
    return fold_values<Part::kCount>(
        [&](int i) { return part[i] != cutoff.logit || token_at(0, 0, i) <= last ? 1u << i : 0; },
        [](uint32_t a, uint32_t b) { return a | b; });
  }

  const Batch& batch_;
  SharedStorage<kFilters>& shared_;
  float* const staging_;
  int first_stripe_, stripe_step_;
  int turn_ = 0;
};

}  // namespace specdec::cuda
