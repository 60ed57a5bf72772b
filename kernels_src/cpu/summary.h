// What one reading of a row says about it and its stripes.
#pragma once

#include "cpu/draw.h"

namespace specdec::cpu {

struct Summary {
  float max = -INFINITY;  // not finite if the row is broken
  float mass = 1.f;       // the total weight, unless the row is greedy or broken
  int argmax = 0;
  float masses[kStripes];    // where `mass` holds, each stripe's part of it
  float unlisted[kStripes];  // the same without the listed tokens

  void read(const ScaledRow& scaled, const Hidden& without = {}, const TokenLists& listed = {}) {
    const int size = scaled.row.size;
    float tops[kStripes];
    int best_tile = 0;
    max = -INFINITY, mass = 1.f, argmax = 0;
    for (int index = 0; index < tile_count(size); ++index) {
      Tile tile(index, size);
      load(scaled, without, tile);
      const float top = largest(tile);
      if (top > max) best_tile = index;
      max = max_or_nan(max, top);

      const int stripe = index % kStripes;
      if (index == stripe) tops[stripe] = -INFINITY, masses[stripe] = unlisted[stripe] = 0.f;
      if (scaled.scale == 0.f || !is_finite(top)) continue;
      if (top > tops[stripe]) rescale(stripe, weight(tops[stripe], top, scaled.scale));
      tops[stripe] = greater(tops[stripe], top);
      alignas(64) float weights[kTileSize];
      const auto weigh_tile = [&] {
        return weigh_into(weights, tile, scaled.row, tops[stripe], scaled.scale);
      };
      const float all = weigh_tile();
      masses[stripe] += all;
      unlisted[stripe] += Hidden{{}, listed}.hide_in(tile) ? weigh_tile() : all;
    }
    if (max != max) return;

    Tile tile(best_tile, size);
    load(scaled, without, tile);
    argmax = tile.first + int(std::find(tile.values, tile.values + tile.count, max) - tile.values);
    if (scaled.scale == 0.f || !is_finite(max)) return;

    double total = 0;
    for (int stripe = 0; stripe < stripe_count(size); ++stripe) {
      rescale(stripe, weight(tops[stripe], max, scaled.scale));
      total += masses[stripe];
    }
    mass = float(total);
  }

 private:
  void rescale(int stripe, float factor) { masses[stripe] *= factor, unlisted[stripe] *= factor; }
};

}  // namespace specdec::cpu
