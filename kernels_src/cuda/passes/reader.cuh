// The readers' side of a pass: from tiles to one summary per stripe.
#pragma once

#include "cuda/passes/summary.cuh"
#include "cuda/passes/team_list.cuh"
#include "cuda/passes/tile_source.cuh"

namespace specdec::cuda {

template <class Tile, class Traits>
class Reader : TileSource<Tile, Traits> {
 public:
  using Source = TileSource<Tile, Traits>;
  using Source::Source;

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
      if (Traits::kSplitsArgmax && kind == Pass::kPart) {
        argmax_of_share(tile, extras);
        tile = {}, extras = {};
        continue;
      }
      join({brief.team_size, brief.rank});
      if (first_stripe_ >= stripe_count(size())) {
        // There are more warps than stripes.
      } else if (kSums && kind == Pass::kResidual) {
        residual();
      } else if (kFilters && kind == Pass::kHistogram) {
        histogram();
      } else if (Traits::kSurveys && kind == Pass::kTop) {
        survey();
      } else {
        if (!brief.is_preloaded) start_reading(rows_of_command(), history(), tile, extras);
        row_stats(brief, tile, extras);
      }
      tile = {}, extras = {};
      if (kFilters && command().kind == Pass::kHistogram) {
        block_sync();
      } else if (Traits::kSurveys && kind == Pass::kTop) {
        if constexpr (Traits::kSurveys) shared_list().sort(team());
      } else {
        shared_.exchange.leave(team());
      }
    }
  }

 private:
  using Source::batch_, Source::shared_, Source::first_stripe_, Source::stripe_step_, Source::turn_;
  using Source::command, Source::team, Source::join, Source::size, Source::p_at, Source::q_at;
  using Source::is_masked, Source::is_edited, Source::is_wanted, Source::history, Source::listed;
  using Source::load, Source::load_extras, Source::prefetch, Source::editable, Source::edit;
  using Source::rows_of_command, Source::start_reading, Source::each_wanted_tile;

  static constexpr bool kWithQ = Traits::kTakesQ, kFilters = Traits::kFilters;
  static constexpr bool kSums = (kWithQ || Traits::kTakesLists || kFilters) && !Traits::kProposes;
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

  // `tile` and `extras` hold those of the first tile.
  SPECDEC_INLINE void row_stats(const Brief& brief, Tile& tile, Extras extras) {
    const bool has_list = listed().ids.data;
    const bool with_q = kWithQ && brief.with_q && !has_list, argmax = brief.argmax;
    const char *p = command().p, *q = kWithQ ? command().q : nullptr;
    const auto row_of = [&](Cursor c) { return kWithQ && c.in_q ? q_at(q) : p_at(p); };
    const float p_scale = brief.p_scale;
    Boosts boosts{};
    if (brief.draws || has_list) {
      boosts = {command().noise.lane_boost(lane_here()),
                kFilters ? command().noise.backup().lane_boost(lane_here()) : 0.f};
    }
    Summary share{}, raw_share{};
    float unlisted_share = 0.f;
    for (Cursor here{first_stripe_, 0};;) {
      const Cursor next = after(here, with_q);
      const bool last = next.tile == kPastTheEnd, in_q = kWithQ && here.in_q;
      const float scale = in_q ? command().q_scale : p_scale;
      const uint32_t unlisted = has_list ? places_without(listed(), here.tile, lane_id()) : ~0u;
      tile.settle(row_of(here), here.tile);
      if (is_masked() && !in_q) tile.keep(places_allowed(extras.mask));
      if (Traits::kDrawsChildren)
        tile.keep(places_without(command().without, here.tile, lane_id()));
      // The next loads start only once this tile has come, as a warp that waits for one load waits
      // for all in flight.
      const auto load_next = [&](Tile& into) {
        load(into, row_of(next), next.tile);
        if (!(kWithQ && next.in_q)) load_extras(command().allowed, history(), next.tile, extras);
      };
      auto&& logits = editable(tile);
      const SeenList seen = extras.seen;
      if constexpr (Traits::kEdits) {
        if (Tile::kTwoFit && !last) load_next(tile);
        if (!in_q && takes_raw_notes()) add_raw(logits, here, raw_share);
      }
      if (!in_q) edit(logits, here.tile, seen);
      const float own_max = logits.max(), max = warp_max(own_max);
      constexpr bool kLoadsAhead = Tile::kTwoFit && !Traits::kEdits;
      Tile ahead;
      if constexpr (kLoadsAhead) {
        ahead = {};
        if (!last) load_next(ahead);
      }
      Summary part{max, 0.f, argmax ? first_token_at(logits, max, here.tile) : 0, own_max};
      Weights weights{};
      if (Traits::kTakesLists && __any_sync(kAllLanes, ~unlisted)) {
        weights = weigh_tile(logits, max, scale, unlisted);
      } else if (scale > 0.f && max != -INFINITY) {
        weights.all = weights.some = weigh_tile(logits, max, scale);
      }
      part.mass = weights.all;
      if (!Tile::kTwoFit && !last) load_next(tile);
      unlisted_share = here.starts_stripe()
                           ? weights.some
                           : merge({share.max, unlisted_share}, {max, weights.some}, scale).mass;
      share = here.starts_stripe() ? part : merge(share, part, scale);
      if (ends_stripe(next)) {
        send<kFilters>(here, share, scale > 0.f, argmax, boosts);
        if (has_list) send<false>({here.tile, 1}, {share.max, unlisted_share}, true, false, boosts);
        if (!in_q) take_note(here, takes_raw_notes() ? Summary(raw_share) : Summary(share));
      }
      if (last) break;
      if constexpr (kLoadsAhead) tile = ahead;
      here = next;
    }
    if (const int rows = command().rows_ahead) {
      join(team());  // again, so that the loop need not hold the first stripe in a register
      prefetch(p_at(command().p + rows * batch_.target.row_stride), first_stripe_);
    }
  }

  // An argmax has no sum whose order matters. So the tiles go to the team's readers in turn, and
  // each reader tells only its own leader, once.
  SPECDEC_INLINE void argmax_of_share(Tile& tile, Extras extras) {
    join(Team());
    const Row row = p_at(command().p);
    prefetch(row, first_stripe_ + stripe_step_);  // any further ones would only delay the loads
    Summary best{-INFINITY, 0.f, kMaxVocabulary};
#pragma unroll 1
    for (int index = first_stripe_; index * kTileSize < size(); index += stripe_step_) {
      const auto load_next = [&](Tile& into) {
        const int next = index + stripe_step_;
        if (next * kTileSize >= size()) return;
        load(into, row, next), load_extras(command().allowed, {}, next, extras);
      };
      tile.settle(row, index);
      if (is_masked()) tile.keep(places_allowed(extras.mask));
      const float max = warp_max(tile.max());
      Tile ahead{};
      if (Tile::kTwoFit) load_next(ahead);
      if (max > best.max) best.index = first_token_at(tile, max, index);
      best.max = max_or_nan(best.max, max);
      if (!Tile::kTwoFit) load_next(ahead);
      tile = ahead;
    }
    const Team alone = Team::of_one();
    shared_.exchange.broadcast(alone, 0, warp_id() - 1, across_lanes(best, false, true));
    shared_.exchange.leave(alone);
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
    if (kWithQ && here.stripe() >= stripe_count(batch_.target.first.size)) return;  // q is longer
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

  // Computes `boost`, if it is still 0, while the loads are in flight. The kernels with the fewest
  // registers would spill, so they do that before they load q.
  SPECDEC_INLINE float residual_of_tile(int tile, float& boost) const {
    using Half = typename Tile::Half;
    constexpr bool kLacksRegisters = Tile::kTwoFit && !kFilters;
    const Command& o = command();
    const ScaledRow p{p_at(o.p), o.p_scale, o.p_max, o.p_factor};
    ScaledRow q{q_at(o.q), o.q_scale, o.q_max, o.q_factor};
    if (!o.with_q) q.row.size = 0;
    float chains[4] = {};
#pragma unroll 1
    for (int first = 0; first < kLaneSize; first += Half::kCount) {
      Half p_stored, q_part;
      p_stored.load(p.row, tile, first);
      Extras extras{};
      const auto prepare = [&] {
        load_extras(o.allowed, history(), tile, extras);
        if (boost == 0.f) boost = o.noise.lane_boost(lane_here());
      };
      if (kLacksRegisters) prepare();
      if constexpr (kWithQ) {
        if constexpr (Half::kAnyRow) {
          batch_.vocabulary_map.data ? q_part.gather(q.row, batch_.vocabulary_map, tile, first)
                                     : q_part.load(q.row, tile, first);
        } else {
          q_part.load(q.row, tile, first);
        }
      }
      if (!kLacksRegisters) prepare();
      p_stored.settle(p.row, tile);
      if (is_masked()) p_stored.keep(places_allowed(extras.mask) >> first);
      auto&& p_part = editable(p_stored);
      edit(p_part, tile, extras.seen, first);
      if (listed().ids.data) p_part.keep(places_without(listed(), tile, lane_id()) >> first);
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

  SPECDEC_INLINE void histogram() {
    if constexpr (kFilters) {
      const Command& o = command();
      const Keys keys(is_edited() ? Dtype::kFloat32 : p_at(o.p).dtype);
      const KeyRange range = o.range;
      const float cutoff = o.cutoff.logit, max = o.p_max, scale = o.p_scale;
      const auto is_in_range = [&](int tile) { return range.may_hold_some(tile); };
      each_wanted_tile(is_in_range, [&](int tile, const auto& logits) {
        uint32_t places = range.of_ties ? places_at(cutoff, logits) : places_from(cutoff, logits);
        const auto add = [&](int place, float logit, int count) {
          const int key = range.key_of(keys, token_at(tile, lane_id(), place), logit, cutoff);
          shared_.histogram.add(range, key, count, logit, max, scale);
        };
        // In a crowded tile, the warp adds all tokens of one logit at once, for as long as that
        // pays. Tied tokens share a bin if they lie in the same run of their lanes.
        constexpr int kCrowded = 6, kLeastGroup = 32;
        int most = __reduce_max_sync(kAllLanes, __popc(places));
        bool groups = most > kCrowded && (!range.of_ties || 1 << range.shift >= kRunSize * kLanes);
#pragma unroll 1
        while (groups) {
          const int place = 31 - __clz(__reduce_or_sync(kAllLanes, places));
          const int lane = __ffs(__ballot_sync(kAllLanes, places >> place & 1)) - 1;
          const float logit = __shfl_sync(kAllLanes, logits.at(place), lane);
          const uint32_t run = (1u << kRunSize) - 1 << place / kRunSize * kRunSize;
          const uint32_t taken = range.of_ties ? places & run : places_at(logit, logits);
          const int count = warp_sum(__popc(taken));
          if (lane_id() == lane) add(place, logit, count);
          places &= ~taken;
          most = __reduce_max_sync(kAllLanes, __popc(places));
          groups = most > 0 && count >= kLeastGroup;
        }
#pragma unroll 1
        for (; most > 0; --most) {
          if (!places) continue;
          const int place = 31 - __clz(places);
          places ^= 1u << place;
          add(place, logits.at(place), 1);
        }
        __syncwarp();
      });
    }
  }

  SPECDEC_INLINE void survey() {
    if constexpr (Traits::kSurveys) {
      TeamList& list = shared_list();
      const Survey wanted = list.survey;
      int appended = 0, counted = 0;
      const auto is_any = [](int) { return true; };
      each_wanted_tile(is_any, [&](int tile, const auto& logits) {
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
        appended += __popc(places);
        if (Traits::kDescribes) counted += __popc(kept_by(wanted.counted));
      });
      list.add_to_tally(team(), {warp_sum(appended), warp_sum(counted)});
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
};

}  // namespace specdec::cuda
