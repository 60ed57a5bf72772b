// A lane's share of a tile in float32, after a request's edits. See rules/edits.h.
#pragma once

#include <cstddef>

#include "cuda/tiles/packed_tile.cuh"

namespace specdec::cuda {

// Those of the block's request. The leader writes them before its first command.
SPECDEC_INLINE Edits& shared_edits() {
  __shared__ Edits edits;
  return edits;
}

// A tile's entries in the history. The first of them are loaded with the tile, as a warp would
// otherwise wait for memory twice more.
class SeenList {
 public:
  // `history` may be null.
  SPECDEC_INLINE void load(const History& history, int tile) {
    *this = {};
    if (!history.tiles || tile >= history.tile_count) return;
    const size_t at = __cvta_generic_to_global(history.tiles + tile) + lane_id() * sizeof(Seen);
    asm volatile("ld.global.b32 %0, [%1];" : "=r"(first_) : "l"(at));
    asm volatile("ld.global.b32 %0, [%1];" : "=r"(second_) : "l"(at + kLanes * sizeof(Seen)));
  }

  template <class Action>
  SPECDEC_INLINE void each(const History& history, int tile, Action action) const {
    const int length = __shfl_sync(kAllLanes, first_, 0);
    if (uint32_t(lane_id() - 1) < uint32_t(length)) action(Seen{first_});
    Seen next{second_};
#pragma unroll 1
    for (int first = kLanes - 1; first < length; first += kLanes) {
      const int i = first + lane_id();
      const Seen own = next;
      if (i + kLanes < length) next = history.tiles[tile].list[i + kLanes];
      if (i < length) action(own);
    }
    __syncwarp();
  }

  // Returns the entry of each lane's own place, of those that `lane` has in the tile.
  SPECDEC_INLINE Seen spread(const History& history, int tile, int lane, uint32_t* room) const {
    room[lane_id()] = 0;
    __syncwarp();
    each(history, tile, [&](Seen seen) {
      const int place = seen.place();
      if (place / kRunSize % kLanes == lane)
        room[place / (kRunSize * kLanes) * kRunSize + place % kRunSize] = seen.bits;
    });
    return {room[lane_id()]};
  }

 private:
  static_assert(offsetof(TileHistory, list) == sizeof(Seen), "the length is entry -1");

  uint32_t first_, second_;
};

// A tile of floats in a warp's own shared memory. Every other group of four lanes swaps the halves
// of its runs, so that vectors have no bank conflicts.
struct Staging {
  EditRoom* room;

  SPECDEC_INLINE float& operator[](int place) const {
    return room->logits[place ^ (place >> 3 & 4)];
  }

  SPECDEC_INLINE uint8_t& count(int place) const { return room->counts[place]; }

  SPECDEC_INLINE void clear_counts() const {
#pragma unroll
    for (int i = 0; i < kTileSize / int(sizeof(uint4)); i += kLanes)
      reinterpret_cast<uint4*>(room->counts)[i + lane_here()] = {};
    __syncwarp();
  }

  // `place` is a constant.
  SPECDEC_INLINE uint4& vector_at(int first_place, int place) const {
    float* run = &(*this)[token_at(0, lane_id(), place % kRunSize)] + token_at(0, 0, first_place);
    return *reinterpret_cast<uint4*>(run + token_at(0, 0, place - place % kRunSize));
  }
};

template <int kPlaces>
class EditedTile : public PackedTile<Dtype::kFloat32, false, kRunSize, kPlaces> {
 public:
  template <class Tile>
  SPECDEC_INLINE explicit EditedTile(const Tile& settled) {
#pragma unroll
    for (int i = 0; i < kPlaces; ++i) this->words_[i] = __float_as_uint(settled[i]);
  }

  // A register cannot be picked by a token's id. So the tile goes through `staging`, where each
  // lane edits one of the listed tokens, whichever lane holds it.
  SPECDEC_INLINE void edit(int node, int tile, int first_place, SeenList seen, Staging staging) {
    const Edits& edits = shared_edits();
    uint32_t* words = this->words_;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kPlaces; i += 4)
      staging.vector_at(first_place, i) = {words[i], words[i + 1], words[i + 2], words[i + 3]};
    __syncwarp();
    edits.apply<WarpLanes>(node, tile, staging,
                           [&](auto action) { seen.each(edits.history(), tile, action); });
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kPlaces; i += 4) {
      const uint4 v = staging.vector_at(first_place, i);
      words[i] = v.x, words[i + 1] = v.y, words[i + 2] = v.z, words[i + 3] = v.w;
    }
  }
};

}  // namespace specdec::cuda
