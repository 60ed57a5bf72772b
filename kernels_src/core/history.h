// The tokens that a slot has seen.
//
// Each tile of the vocabulary has a list of its tokens that were seen, so a pass over a row reads
// only those. An index finds any one token's entry in that list.
#pragma once

#include "core/row.h"

namespace specdec {

// One token's entry. It is 0 for a token that was never seen.
struct Seen {
  static constexpr uint32_t kInPrompt = kTileSize, kOnce = 2 * kTileSize, kMostCount = ~0u / kOnce;

  uint32_t bits;

  // Without its place.
  SPECDEC_INLINE static Seen of(uint32_t count, bool in_prompt) {
    return {lesser(count, kMostCount) * kOnce + in_prompt * kInPrompt};
  }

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

static_assert(sizeof(TileHistory) == kTileHistoryBytes && kTileHistoryBytes % 128 == 0);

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

  // Lists one tile anew, from `seen(token)` for each of its tokens in the vocabulary. That gives a
  // `Seen` without its place. A lane takes every 32nd token, so that the warp's loads coalesce.
  template <class Lanes, class SeenOf>
  SPECDEC_INLINE void fill_tile(int tile, int size, SeenOf seen) const {
    TileHistory& own = tiles[tile];
    // A reader loads this many entries before it knows the length.
    Lanes::each(2 * kLanes, [&](int i) { own.list[i] = {0}; });
    uint32_t places = 0;
    const auto count_seen = [&](int lane) {
      int count = places = 0;
      SPECDEC_UNROLL
      for (int i = 0; i < kLaneSize; ++i) {
        const int token = token_at<1>(tile, lane, i);
        const bool is_seen = (seen(lesser(token, size - 1)).bits != 0) & (token < size);
        places |= uint32_t(is_seen) << i, count += is_seen;
      }
      return count;
    };
    Lanes::scan(kLanes, count_seen, [&](int lane, int64_t end) {
      if (lane == kLanes - 1) own.length = uint32_t(end), own.is_spoiled = 0;
      SPECDEC_UNROLL
      for (int i = 0; i < kLaneSize; ++i) own.index[token_at<1>(0, lane, i)] = 0;
      SPECDEC_NO_UNROLL
      for (int i = 0; places; ++i, places >>= 1) {
        if (!(places & 1)) continue;
        const int place = token_at<1>(0, lane, i);
        own.index[place] = uint16_t(end);
        own.list[--end] = {seen(tile * kTileSize + place).bits + place};
      }
    });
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
