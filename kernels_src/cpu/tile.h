// One tile of a row as floats, and the loops over it, which the compiler vectorises.
//
// Each loop is compiled for several instruction sets, and the loader picks one, so a cache can move
// between machines. All give the same bits: no multiply and add are fused, and sums are split into
// a fixed number of parts.
#pragma once

#include <algorithm>
#include <string_view>

#include "cpu/lanes.h"
#include "rules/pass.h"

#ifdef __x86_64__
#define SPECDEC_VECTORISED static __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define SPECDEC_VECTORISED static
#endif

namespace specdec::cpu {

constexpr int kParts = 16;

struct Tile {
  int first;  // token
  int count;  // of values. It is a multiple of kParts, and tokens past the row's end are
              // impossible.
  alignas(64) float values[kTileSize];

  // Of a row with `size` tokens.
  Tile(int index, int size)
      : first(index * kTileSize),
        count(lesser(kTileSize, (size - first + kParts - 1) / kParts * kParts)) {}
};

SPECDEC_VECTORISED void widen(const char* __restrict data, Dtype dtype, int count,
                              float* __restrict values) {
  const uint16_t* halves = reinterpret_cast<const uint16_t*>(data);
  if (dtype == Dtype::kFloat32) {
    memcpy(values, data, count * sizeof(float));
  } else if (dtype == Dtype::kFloat16) {
    for (int i = 0; i < count; ++i) values[i] = from_half(halves[i]);
  } else {
    for (int i = 0; i < count; ++i) values[i] = bit_cast<float>(uint32_t(halves[i]) << 16);
  }
}

SPECDEC_VECTORISED void mask(const uint32_t* __restrict allowed, int count,
                             float* __restrict values) {
  for (int first = 0; first < count; first += kParts) {
    const uint32_t bits = allowed[first / 32] >> first % 32;
    for (int i = 0; i < kParts; ++i)
      values[first + i] = bits >> i & 1 ? values[first + i] : -INFINITY;
  }
}

// The tokens that a pass takes for impossible.
struct Hidden {
  Siblings siblings;
  TokenLists listed;

  // Returns whether the tile has any.
  bool hide_in(Tile& tile) const {
    bool found = false;
    const auto hide = [&](uint64_t token) {
      if (token - tile.first < uint64_t(tile.count))
        tile.values[token - tile.first] = -INFINITY, found = true;
    };
    siblings.each([&](int, int token) { hide(token); });
    for (int i = 0; i < listed.count; ++i) hide(listed.ids.get(0, i));
    return found;
  }
};

// Where `Edits` works on a tile.
struct Room {
  float* logits;
  uint8_t* counts;

  float& operator[](int place) const { return logits[place]; }
  uint8_t& count(int place) const { return counts[place]; }
  void clear_counts() const { std::fill_n(counts, kTileSize, 0); }
};

// Fills the tile with logits.
static void load(const ScaledRow& scaled, const Hidden& hidden, Tile& tile) {
  const Row& row = scaled.row;
  if (row.step != row.width() || row.holds_probabilities || scaled.vocabulary_map.data) {
    for (int i = 0; i < tile.count; ++i) tile.values[i] = row.decode(scaled.load(tile.first + i));
  } else {
    const int stored = std::clamp(row.size - tile.first, 0, tile.count);
    widen(row.data + tile.first * row.step, row.dtype, stored, tile.values);
    std::fill(tile.values + stored, tile.values + tile.count, -INFINITY);
    if (scaled.allowed) mask(scaled.allowed + tile.first / 32, stored, tile.values);
  }
  if (scaled.edits) {
    std::fill(tile.values + tile.count, tile.values + kTileSize, -INFINITY);
    const History& history = scaled.edits->history();
    const int index = tile.first / kTileSize;
    uint8_t counts[kTileSize];
    scaled.edits->apply<OneLane>(scaled.node, index, Room{tile.values, counts}, [&](auto action) {
      OneLane::each(history.length(index), [&](int i) { action(history.tiles[index].list[i]); });
    });
  }
  if (scaled.mending.found) {
    for (int i = 0; i < tile.count; ++i) tile.values[i] = scaled.mending.apply(tile.values[i]);
  }
  hidden.hide_in(tile);
}

// NaN if any value is. Floats are compared as ints here, as only those reductions are vectorised.
SPECDEC_VECTORISED float largest(const Tile& tile) {
  int top = INT32_MIN, size = 0;
  for (int i = 0; i < tile.count; ++i) {
    const int bits = bit_cast<int>(tile.values[i]);
    top = greater(top, flip_negative(bits));
    size = greater(size, bits & INT32_MAX);
  }
  return size > bit_cast<int>(INFINITY) ? NAN : bit_cast<float>(flip_negative(top));
}

SPECDEC_INLINE float total_of(const float (&parts)[kParts]) {
  float quarters[4];
  for (int i = 0; i < 4; ++i)
    quarters[i] = (parts[i] + parts[i + 8]) + (parts[i + 4] + parts[i + 12]);
  return (quarters[0] + quarters[2]) + (quarters[1] + quarters[3]);
}

SPECDEC_VECTORISED float sum(const Tile& tile) {
  float parts[kParts] = {};
  for (int first = 0; first < tile.count; first += kParts) {
    for (int i = 0; i < kParts; ++i) parts[i] += tile.values[first + i];
  }
  return total_of(parts);
}

// Stores the weights of a tile of `row`, and returns their sum. The arithmetic hides the time that
// memory takes, both for these stores and for the row's next tile, which is prefetched.
SPECDEC_VECTORISED float weigh_into(float* __restrict weights, const Tile& tile, const Row& row,
                                    float max, float scale) {
  const uintptr_t step = row.step, next = uintptr_t(row.data) + (tile.first + kTileSize) * step;
  float parts[kParts] = {};
  for (int first = 0, count = tile.count; first < count; first += kParts) {
    __builtin_prefetch(reinterpret_cast<const void*>(next + first * step));
    for (int i = 0; i < kParts; ++i)
      parts[i] += weights[first + i] = weight(tile.values[first + i], max, scale);
  }
  return total_of(parts);
}

// Turns logits into weights, times a factor.
SPECDEC_VECTORISED void weigh(Tile& tile, float max, float scale, float factor) {
  for (int i = 0, count = tile.count; i < count; ++i)
    tile.values[i] = weight(tile.values[i], max, scale) * factor;
}

SPECDEC_VECTORISED void apply(Cutoff cutoff, Tile& tile) {
  for (int i = 0, first = tile.first, count = tile.count; i < count; ++i)
    tile.values[i] = cutoff.apply(first + i, tile.values[i]);
}

// Leaves max(p - q, 0) in p.
SPECDEC_VECTORISED void subtract(Tile& p, const Tile& q) {
  for (int i = 0, count = p.count; i < count; ++i)
    p.values[i] = greater(0.f, p.values[i] - q.values[i]);
}

// Sets a flag for each value that is at least `bound`.
SPECDEC_VECTORISED void flag_from(float bound, const Tile& tile, char* __restrict flags) {
  for (int i = 0, count = tile.count; i < count; ++i) flags[i] = tile.values[i] >= bound;
}

// Calls `action(token, logit)` for those values.
template <class Action>
void each_from(float bound, const Tile& tile, int row_size, Action action) {
  char flags[kTileSize];
  flag_from(bound, tile, flags);
  const std::string_view all(flags, lesser(tile.count, row_size - tile.first));
  for (size_t i = all.find(1); i != all.npos; i = all.find(1, i + 1))
    action(tile.first + int(i), tile.values[i]);
}

// Raises each of kLanes runs to the values that its lane has in this tile.
SPECDEC_VECTORISED void raise_runs(const Tile& tile, float* __restrict runs) {
  constexpr int kRound = kLanes * kRunSize;
  for (int first = 0; first < tile.count; first += kRound) {
    for (int i = 0, count = lesser(kRound, tile.count - first); i < count; ++i)
      runs[i] = greater(runs[i], tile.values[first + i]);
  }
}

}  // namespace specdec::cpu
