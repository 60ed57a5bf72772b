// The row passes as plain loops. Draws race the same tokens with the same noise as on the GPU.
#pragma once

#include "rules/pass.h"

namespace specdec::cpu {

struct OneLane {
  template <class Test>
  static int first(int begin, int end, Test test) {
    for (int i = begin; i < end; ++i) {
      if (test(i)) return i;
    }
    return -1;
  }

  template <class Action>
  static void each(int count, Action action) {
    for (int i = 0; i < count; ++i) action(i);
  }

  template <class T>
  static void store(T& place, const T& value) {
    place = value;
  }
};

inline Tally argmax(const Row& row) {
  Tally tally{-INFINITY, 1.f, 0};
  for (int token = 0; token < row.size; ++token) {
    const float logit = row.logit(token);
    if (logit > tally.max) tally.token = token;
    tally.max = max_or_nan(tally.max, logit);
  }
  return tally;
}

// Sums the weights of its runners, and keeps the fastest.
struct Race {
  double total = 0;
  float best = 0.f;
  int winner = -1;

  template <class Boost>
  void enter(int runner, double weight, bool draws, Boost boost) {
    total += weight;
    if (!draws || !(weight > 0)) return;
    const float speed = float(weight) * boost();
    if (speed > best) winner = runner, best = speed;
  }
};

// Sums `weight_of(token)` over a row of `size` tokens and, given noise, draws in proportion to it.
template <class Weight>
Tally weigh(int size, float max, const Noise* noise, Weight weight_of) {
  const auto race_tokens = [&](int stripe, int lane, bool draws) {
    Race race;
    for (int place = 0;; ++place) {
      const int token = token_at(stripe + place / kLaneSize * kStripes, lane, place % kLaneSize);
      if (token >= size) return race;
      race.enter(token, weight_of(token), draws, [&] { return noise->token_boost(place); });
    }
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

inline Tally survey(const Row& row, float scale, const Noise* noise) {
  const Tally top = argmax(row);
  const float max = top.max;
  if (scale == 0.f || !is_finite(max)) return top;
  return weigh(row.size, max, noise,
               [&](int token) { return weight(row.logit(token), max, scale); });
}

struct Passes {
  using Lanes = OneLane;

  static constexpr bool kTakesQ = true;

  void start(const Pass&) const {}

  Tallies finish(const Pass& pass) const {
    const Term &p = pass.p, &q = pass.q;
    const Noise* noise = pass.draws ? &pass.noise : nullptr;
    if (pass.kind == Pass::kSurvey) {
      return {survey(p.row, p.scale, noise),
              pass.with_q ? survey(q.row, q.scale, nullptr) : Tally{}};
    }
    const auto residual = [&](int token) {
      return residual_weight(p, p.row.logit(token), q, q.row.logit(pass.with_q ? token : -1));
    };
    return {weigh(p.row.size, 0.f, noise, residual), {}};
  }
};

}  // namespace specdec::cpu
