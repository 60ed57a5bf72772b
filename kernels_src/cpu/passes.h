// The row passes as plain loops. Draws race the same tokens with the same noise as on the GPU.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/lanes.h"
#include "rules/pass.h"
#include "rules/walk.h"

namespace specdec::cpu {

template <class Logit>
Reduction argmax(int size, Logit logit_of) {
  Reduction reduction{-INFINITY, 1.f, 0};
  for (int token = 0; token < size; ++token) {
    const float logit = logit_of(token);
    if (logit > reduction.max) reduction.token = token;
    reduction.max = max_or_nan(reduction.max, logit);
  }
  return reduction;
}

// Calls `action(token, place)` for one lane's tokens of a stripe.
template <class Action>
void each_token(int stripe, int lane, int size, Action action) {
  for (int place = 0;; ++place) {
    const int token = token_at(stripe + place / kLaneSize * kStripes, lane, place % kLaneSize);
    if (token >= size) return;
    action(token, place);
  }
}

// Sums the weights of its runners, and keeps the fastest.
struct Race {
  double total = 0;
  float best = 0.f;
  int winner = -1;

  template <class Boost>
  void enter(int fastest, double weight, bool draws, Boost boost) {
    total += weight;
    if (!draws || !(weight > 0)) return;
    const float speed = float(weight) * boost();
    if (speed > best) winner = fastest, best = speed;
  }
};

// Sums `weight_of(token)` over a row of `size` tokens and, given noise, draws in proportion to it.
template <class Weight>
Reduction weigh(int size, float max, const Noise* noise, Weight weight_of) {
  const auto race_tokens = [&](int stripe, int lane, bool draws) {
    Race race;
    each_token(stripe, lane, size, [&](int token, int place) {
      race.enter(token, weight_of(token), draws, [&] { return noise->token_boost(place); });
    });
    return race;
  };
  const auto race_lanes = [&](int stripe, bool draws) {
    Race race;
    for (int lane = 0; lane < kLanes; ++lane) {
      race.enter(lane, race_tokens(stripe, lane, false).total, draws,
                 [&] { return noise->lane_boost(lane); });
    }
    return race;
  };
  Race stripes;
  for (int stripe = 0; stripe < stripe_count(size); ++stripe) {
    stripes.enter(stripe, race_lanes(stripe, false).total, noise, [&] {
      float boosts[4];
      noise->stripe_boosts(stripe % kLanes, boosts);
      return boosts[stripe / kLanes];
    });
  }
  const int lane = stripes.winner < 0 ? -1 : race_lanes(stripes.winner, true).winner;
  return {max, float(stripes.total),
          lane < 0 ? -1 : race_tokens(stripes.winner, lane, true).winner};
}

// The tokens of some siblings, which a pass asks about for every token of a row.
class TokenSet {
 public:
  TokenSet() = default;

  explicit TokenSet(const Siblings& siblings) {
    siblings.each([&](int, int token) {
      if (size_t(token) >= held_.size()) held_.resize(token + 1);
      held_[token] = true;
    });
  }

  bool has(int token) const { return size_t(token) < held_.size() && held_[token]; }

 private:
  std::vector<bool> held_;
};

// Without noise, the token is the argmax.
inline Reduction row_stats(ScaledRow term, const TokenSet& without, const Noise* noise) {
  term.vocabulary_map = {};
  const auto logit = [&](int token) { return without.has(token) ? -INFINITY : term.logit(token); };
  const Reduction top = argmax(term.row.size, logit);
  if (term.scale == 0.f || !is_finite(top.max)) return top;
  const Reduction reduction = weigh(term.row.size, top.max, noise, [&](int token) {
    return weight(logit(token), top.max, term.scale);
  });
  return {top.max, reduction.mass, noise ? reduction.token : top.token};
}

// The `Passes` of rules/distributions.h, rules/filters/bounds.h and rules/filters/radix_select.h.
class Passes {
 public:
  using Lanes = OneLane;
  static constexpr bool kTakesQ = true, kTakesFixed = true, kTakesTrees = true, kTakesChains = true,
                        kFilters = true, kOptions = true;
  static constexpr Rule kRule = Rule::kToken;

  void start(const Pass&) const {}

  Reductions finish(const Pass& pass) const {
    const ScaledRow &p = pass.p, &q = pass.q;
    const Noise* noise = pass.draws ? &pass.noise : nullptr;
    const TokenSet without(pass.without);
    if (pass.kind == Pass::kRowStats) {
      Reductions reductions{row_stats(p, without, noise), {}};
      if (pass.with_q) reductions.p.token = kNone, reductions.q = row_stats(q, {}, nullptr);
      return reductions;
    }
    const auto residual = [&](int token) {
      if (without.has(token)) return 0.f;
      return residual_weight(pass, token, p.logit(token), pass.with_q ? q.logit(token) : -INFINITY);
    };
    return {
        weigh(greater(p.row.size, q.vocabulary_map.data ? 0 : q.row.size), 0.f, noise, residual),
        {}};
  }

  void histogram(const Pass& pass) {
    const Keys keys(pass.p.row.dtype);
    for (Amount& bin : bins_) bin = {};
    for (int token = 0; token < pass.p.row.size; ++token) {
      const float logit = pass.p.logit(token);
      const float cutoff = pass.cutoff.logit;
      const uint32_t depth = pass.range.depth(pass.range.key_of(keys, token, logit, cutoff));
      if (!(logit >= cutoff) || depth > pass.range.span) continue;
      Amount& bin = bins_[depth >> pass.range.shift];
      bin = bin + Amount{Amount::mass_of(weight(logit, pass.p.max, pass.p.scale)), 1, 0};
    }
    for (int bin = 1; bin < KeyRange::kBins; ++bin) bins_[bin] = bins_[bin] + bins_[bin - 1];
  }

  Amount down_to(int bin) const { return bins_[bin]; }

  void keep_stripe_stats(const Pass& stats, float max) {
    stripes_.clear();
    for (int stripe = 0; stripe < stripe_count(stats.p.row.size); ++stripe) {
      float tops[kLanes];
      double mass = 0;
      for (int lane = 0; lane < kLanes; ++lane) {
        tops[lane] = -INFINITY;
        each_token(stripe, lane, stats.p.row.size, [&](int token, int) {
          const float logit = stats.p.logit(token);
          tops[lane] = fmaxf(tops[lane], logit);
          mass += weight(logit, max, stats.p.scale);
        });
      }
      const float top = *std::max_element(tops, tops + kLanes);
      std::replace(tops, tops + kLanes, top, -INFINITY);
      const float second = *std::max_element(tops, tops + kLanes);
      stripes_.push_back(StripeStats::of(top, second, float(mass), max, stats.p.scale));
    }
  }

  template <class Value>
  auto sum_stripes(Value value) const {
    decltype(value(StripeStats{})) total = 0;
    for (const StripeStats& stripe : stripes_) total += value(stripe);
    return total;
  }

  int backup_draw(const Pass& stats, float max, float dropped) const {
    const Noise backup = stats.noise.backup();
    const auto weight_of = [&](int token) {
      const bool runs = stripes_[token / kTileSize % kStripes].max > dropped;
      return runs ? weight(stats.p.logit(token), max, stats.p.scale) : 0.f;
    };
    return weigh(stats.p.row.size, max, &backup, weight_of).token;
  }

 private:
  std::vector<StripeStats> stripes_;
  Amount bins_[KeyRange::kBins];
};

}  // namespace specdec::cpu
