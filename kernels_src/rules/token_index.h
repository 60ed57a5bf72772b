// Links a request's lists of tokens into chains, so that the entries for one tile, or for one
// token, are found without a search of all. Each stripe has chains of its own, and more for longer
// lists.
#pragma once

#include "core/views.h"
#include "rules/tree.h"

namespace specdec {

// The entries are numbered from 1. A chain holds all those of one token, in rising order.
class TokenIndex {
 public:
  static constexpr int kMostEntries = UINT16_MAX;

  TokenIndex() = default;

  // For at most `count` entries.
  SPECDEC_ANYWHERE static constexpr size_t bytes(int count) {
    return (kStripes << bits_for(count)) * sizeof(uint16_t) + (count + 1) * sizeof(Link);
  }

  // `memory` has that many bytes.
  template <class Lanes>
  SPECDEC_INLINE static TokenIndex empty(int count, void* memory) {
    TokenIndex index;
    const int bits = index.bits_ = bits_for(count);
    uint16_t* const heads = index.heads_ = static_cast<uint16_t*>(memory);
    index.links_ = reinterpret_cast<Link*>(heads + (kStripes << bits));
    constexpr int kAtOnce = kStripes / kLanes;
    Lanes::each(kLanes << bits, [&](int i) {
      for (int j = 0; j < kAtOnce; ++j) heads[i * kAtOnce + j] = 0;
    });
    return index;
  }

  // Adds the entries from `first` on, which come before all that it has. `load(i)` gives what holds
  // the i-th of them, and `token_in` finds its token there. One in no vocabulary is left out.
  template <class Lanes, class Load, class TokenIn>
  SPECDEC_INLINE void prepend(int first, int count, Load load, TokenIn token_in) const {
    uint32_t token = 0;
    const auto chain = [&](const auto& loaded) {
      const uint64_t id = token_in(loaded);
      return id < kMaxVocabulary ? chain_of(token = uint32_t(id)) : kNone;
    };
    Lanes::template link<bits_of(kStripes) + kMostBits>(
        first, count, load, chain, heads_,
        [&](int number, int next) { links_[number] = {rest_of(token), uint16_t(next)}; });
  }

  // Calls `action(number)` for each entry of the token.
  template <class Action>
  SPECDEC_INLINE void each_of(int token, Action action) const {
    follow(chain_of(token), [&](int number, int rest) {
      if (rest == rest_of(token)) action(number);
    });
  }

  // Whether the tile's stripe has any entry.
  template <class Lanes>
  SPECDEC_INLINE bool may_have_some(int tile) const {
    const uint16_t* const heads = heads_ + chain_of(tile * kTileSize);
    return Lanes::first(0, 1 << bits_, [&](int i) { return heads[i] != 0; }) != kNone;
  }

  // Calls `action(number, place)` for each entry of the tile. One lane has all those of a token.
  template <class Lanes, class Action>
  SPECDEC_INLINE void each_in(int tile, Action action) const {
    Lanes::each(1 << bits_, [&](int i) {
      follow(chain_of(tile * kTileSize) + i, [&](int number, int rest) {
        if (rest / kTileSize == tile / kStripes) action(number, rest % kTileSize);
      });
    });
  }

 private:
  struct alignas(4) Link {
    uint16_t rest;  // the token without its stripe
    uint16_t next;  // or 0
  };

  static_assert(kMaxVocabulary / kStripes <= 1 << 16);

  // A stripe has up to a chain for each lane. A range of ids then makes none longer than 32.
  static constexpr int kMostBits = bits_of(kLanes);

  SPECDEC_ANYWHERE static constexpr int bits_for(int count) {
    int bits = 0;
    for (int i = 0; i < kMostBits; ++i) bits += count > 16 << i;
    return bits;
  }

  SPECDEC_INLINE static uint16_t rest_of(uint32_t token) {
    return token / (kStripes * kTileSize) * kTileSize + token % kTileSize;
  }

  SPECDEC_INLINE int chain_of(uint32_t token) const {
    return token / kTileSize % kStripes << bits_ | (token & ((1 << bits_) - 1));
  }

  template <class Action>
  SPECDEC_INLINE void follow(int chain, Action action) const {
    SPECDEC_NO_UNROLL
    for (int number = heads_[chain]; number;) {
      const Link link = links_[number];
      action(number, link.rest);
      number = link.next;
    }
  }

  uint16_t* heads_;
  Link* links_;
  int bits_;
};

}  // namespace specdec
