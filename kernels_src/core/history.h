// The tokens that a slot has seen, as specdec_jit/_ops/history.py lays them out.
//
// Each tile of the vocabulary has a list of its tokens that were seen, so a pass over a row reads
// only those. An index finds any one token's entry in that list.
#pragma once

#include "core/row.h"

namespace specdec {

// One token's entry. It is 0 for a token that was never seen.
struct Seen {
  static constexpr uint32_t kInPrompt = kTileSize, kOnce = 2 * kTileSize;

  uint32_t bits;

  SPECDEC_INLINE int place() const { return bits % kTileSize; }  // in its tile
  SPECDEC_INLINE bool in_prompt() const { return bits & kInPrompt; }
  SPECDEC_INLINE int count() const { return bits / kOnce; }  // in the output
};

struct alignas(16) TileHistory {
  uint32_t length;
  Seen list[kTileSize];
  uint32_t is_spoiled;  // only in a slot's first tile: a token could not be counted
  uint32_t padding[30];
  uint16_t index[kTileSize];  // by place: one more than the number of its entry, or 0
};

static_assert(sizeof(TileHistory) % 128 == 0);

struct History {
  TileHistory* tiles;  // null if there is no history
  int tile_count;

  // In a table that starts with this slot.
  SPECDEC_INLINE History of_slot(int64_t slot) const {
    return {tiles + slot * tile_count, tile_count};
  }

  // Of any slot in such a table, which may be null.
  SPECDEC_INLINE bool is_spoiled(int64_t slot) const {
    return tiles && of_slot(slot).tiles->is_spoiled;
  }

  SPECDEC_INLINE int length(int tile) const { return tile < tile_count ? tiles[tile].length : 0; }

  SPECDEC_INLINE Seen find(int token) const {
    const uint32_t tile = uint32_t(token) / kTileSize;
    const int number = tile < uint32_t(tile_count) ? tiles[tile].index[token % kTileSize] : 0;
    return {number ? tiles[tile].list[number - 1].bits : 0};
  }

  // Counts each `token(i)` that is in the vocabulary, and calls `overflow` where it cannot.
  template <class Lanes, class Token, class Overflow>
  SPECDEC_INLINE void count_all(int tokens, int size, Token token, Overflow overflow) const {
    // Tokens of different tiles share no memory.
    const auto tile_of = [&](int i) {
      const uint64_t id = token(i);
      return id < uint64_t(size) ? int(id / kTileSize) : -1;
    };
    Lanes::each_in_order(tokens, tile_of, [&](int i, int) {
      if (!count(int(token(i)))) overflow();
    });
  }

 private:
  // Returns false if the token's count is already the largest that an entry holds.
  SPECDEC_INLINE bool count(int token) const {
    TileHistory& tile = tiles[token / kTileSize];
    const int place = token % kTileSize;
    if (!tile.index[place]) {
      tile.list[tile.length] = {uint32_t(place)};
      tile.index[place] = ++tile.length;
    }
    uint32_t& bits = tile.list[tile.index[place] - 1].bits;
    if (bits + Seen::kOnce < bits) return false;
    bits += Seen::kOnce;
    return true;
  }
};

}  // namespace specdec
