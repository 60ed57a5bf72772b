// A draw from a row of weights. It races the same tokens with the same noise as on the GPU.
#pragma once

#include "core/noise.h"
#include "cpu/tile.h"

namespace specdec::cpu {

template <class Action>
void each_tile(int stripe, int size, Action action) {
  for (int index = stripe; index < tile_count(size); index += kStripes) {
    Tile tile(index, size);
    action(tile);
  }
}

struct Race {
  float best = 0.f;
  int winner = kNone;

  template <class Boost>
  void enter(int entrant, float weight, Boost boost) {
    if (!(weight > 0.f)) return;
    const float speed = weight * boost();
    if (speed > best) winner = entrant, best = speed;
  }
};

// `masses` has the weight of each stripe, and `fill(tile)` gives the weights of a tile's tokens.
template <class Fill>
int draw(const float* masses, int size, const Noise& noise, Fill fill) {
  Race stripes, lanes, tokens;
  float boosts[kLanes][4];
  for (int stripe = 0; stripe < stripe_count(size); ++stripe) {
    if (stripe < kLanes) noise.stripe_boosts(stripe, boosts[stripe]);
    stripes.enter(stripe, masses[stripe], [&] { return boosts[stripe % kLanes][stripe / kLanes]; });
  }
  if (stripes.winner == kNone) return kNone;

  float lane_masses[kLanes] = {};
  each_tile(stripes.winner, size, [&](Tile& tile) {
    fill(tile);
    for (int i = 0; i < tile.count; ++i) lane_masses[i / kRunSize % kLanes] += tile.values[i];
  });
  for (int lane = 0; lane < kLanes; ++lane)
    lanes.enter(lane, lane_masses[lane], [&] { return noise.lane_boost(lane); });
  if (lanes.winner == kNone) return kNone;

  int passed = 0;
  each_tile(stripes.winner, size, [&](Tile& tile) {
    fill(tile);
    for (int place = 0; place < kLaneSize; ++place) {
      const int i = token_at(0, lanes.winner, place);
      if (i >= tile.count) break;
      tokens.enter(tile.first + i, tile.values[i],
                   [&] { return noise.token_boost(passed + place); });
    }
    passed += kLaneSize;
  });
  return tokens.winner;
}

}  // namespace specdec::cpu
