// A lane's share of a tile in float32, after a request's edits. See rules/edits.h.
#pragma once

#include "cuda/tiles/packed_tile.cuh"

namespace specdec::cuda {

// Those of the block's request. The leader writes them before its first command.
SPECDEC_INLINE Edits& shared_edits() {
  __shared__ Edits edits;
  return edits;
}

// Starts a tile's history on its way: its length, and the first entries of its list.
SPECDEC_INLINE void prefetch_history(const History& history, int tile, int first_entry = 0) {
  if (tile >= history.tile_count) return;
  const size_t at = __cvta_generic_to_global(history.tiles[tile].list + first_entry);
  asm volatile("prefetch.global.L1 [%0];" ::"l"(at));
}

template <int kPlaces>
class EditedTile : public PackedTile<Dtype::kFloat32, false, kRunSize, kPlaces> {
 public:
  template <class Tile>
  SPECDEC_INLINE explicit EditedTile(const Tile& settled) {
#pragma unroll
    for (int i = 0; i < kPlaces; ++i) this->words_[i] = __float_as_uint(settled[i]);
  }

  // A register cannot be picked by a token's id. So the tile goes through `staging`, the warp's own
  // shared memory, where each lane edits one of the listed tokens, whichever lane holds it.
  SPECDEC_INLINE void edit(int node, int tile, int first_place, float* staging) {
    const Edits& edits = shared_edits();
    const int first_entry = (lane_id() + 1) * kLanes - 1;
    if (first_entry < edits.history().length(tile))
      prefetch_history(edits.history(), tile, first_entry);
    uint32_t* words = this->words_;
    float* own = staging + token_at(0, lane_id(), first_place);
    const auto vector = [&](int i) { return reinterpret_cast<uint4*>(own + token_at(0, 0, i)); };
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kPlaces; i += 4)
      *vector(i) = {words[i], words[i + 1], words[i + 2], words[i + 3]};
    __syncwarp();
    edits.apply<WarpLanes>(node, tile, staging);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kPlaces; i += 4) {
      const uint4 v = *vector(i);
      words[i] = v.x, words[i + 1] = v.y, words[i + 2] = v.z, words[i + 3] = v.w;
    }
  }
};

}  // namespace specdec::cuda
