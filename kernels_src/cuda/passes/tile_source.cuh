// How a reader gets at the logits of a tile: its command, its share of the row, masks and edits.
#pragma once

#include "cuda/passes/command.cuh"
#include "cuda/tiles/edited_tile.cuh"

namespace specdec::cuda {

// The rows of a team's first node, as far as they are known without the leader. Any may be null.
struct FirstRows {
  const char *p, *q, *allowed;
  int64_t slot;  // with `kEdits` or `kTakesLists`
};

// What is loaded with a tile of p.
struct Extras {
  uint32_t mask;
  SeenList seen;
};

template <class Tile, class Traits>
class TileSource {
 public:
  // `batch` gives the form of the rows, and commands say where they are. In a call with edits,
  // `staging` has a room for each reader.
  SPECDEC_INLINE TileSource(const Batch& batch, SharedStorage<Traits::kFilters>& shared,
                            EditRoom* staging)
      : batch_(batch), shared_(shared), staging_(staging) {
    join(Team());
  }

 protected:
  SPECDEC_INLINE static Row at(Row row, const char* data) {
    row.data = data;
    return Tile::as_compiled(row);
  }

  SPECDEC_INLINE Row p_at(const char* data) const { return at(batch_.target.first, data); }
  SPECDEC_INLINE Row q_at(const char* data) const { return at(batch_.draft.first, data); }
  SPECDEC_INLINE int size() const { return pass_size<Traits>(batch_); }
  SPECDEC_INLINE const Command& command() const { return shared_.commands[turn_ & 1]; }
  SPECDEC_INLINE Team team() const { return {command().team_size, command().rank}; }
  SPECDEC_INLINE bool is_masked() const { return batch_.allowed.first.data; }

  SPECDEC_INLINE void join(const Team& team) {
    first_stripe_ = team.rank + team.size * (warp_id() - 1);
    stripe_step_ = team.size * (blockDim.x / kLanes - 1);
  }

  SPECDEC_INLINE FirstRows rows_of_command() const {
    const Command& c = command();
    return {c.p, Traits::kTakesQ && c.with_q && !listed().ids.data ? c.q : nullptr,
            reinterpret_cast<const char*>(c.allowed)};
  }

  // The tile's 32 words of the bitmask. Each four lanes get the four words that hold their runs.
  SPECDEC_INLINE uint32_t load_mask(const void* allowed, int tile) const {
    const uint32_t lane = lane_here();
    const int word = tile * kLanes + lane % 4 * 8 + lane / 4;
    return word * 32 < batch_.target.first.size
               ? __ldcg(static_cast<const uint32_t*>(allowed) + word)
               : 0;
  }

  SPECDEC_INLINE bool is_edited() const {
    if constexpr (Traits::kEdits) return command().edited_node != kNone;
    return false;
  }

  SPECDEC_INLINE TokenLists listed() const {
    TokenLists list = batch_.list_at(0, 0);
    list.ids.data = Traits::kTakesLists ? command().listed : nullptr;
    return list;
  }

  SPECDEC_INLINE void load(Tile& tile, const Row& row, int index) const {
    if constexpr (Traits::kProposes && Tile::kAnyRow) {
      if (batch_.vocabulary_map.data) return tile.gather(row, batch_.vocabulary_map, index, 0);
    }
    tile.load(row, index);
  }

  SPECDEC_INLINE History history() const {
    if constexpr (Traits::kEdits) return shared_edits().history();
    return {};
  }

  SPECDEC_INLINE void load_extras(const void* allowed, const History& history, int tile,
                                  Extras& extras) const {
    if (is_masked()) extras.mask = load_mask(allowed, tile);
    if (Traits::kEdits) extras.seen.load(history, tile);
  }

  // The logits of a settled tile, or of a part of it, in a form that `edit` can change.
  template <class Part>
  SPECDEC_INLINE static decltype(auto) editable(Part& part) {
    if constexpr (Traits::kEdits) {
      return EditedTile<Part::kCount>(part);
    } else {
      return part;
    }
  }

  // Applies the request's edits to logits of p, and then the row's mending.
  template <class Logits>
  SPECDEC_INLINE void edit(Logits& logits, int tile, SeenList seen, int first_place = 0) const {
    if constexpr (Traits::kEdits) {
      const Staging own{staging_ + (warp_id() - 1)};
      if (is_edited()) logits.edit(command().edited_node, tile, first_place, seen, own);
    }
    if (!Traits::kDrawsChildren && SPECDEC_RARELY(command().mending.found))
      logits.mend(command().mending);
  }

  SPECDEC_INLINE bool is_wanted(uint32_t stripe) const {
    return command().stripes[stripe / kLanes] >> stripe % kLanes & 1;
  }

  SPECDEC_INLINE static void prefetch(const Row& row, int tile) {
    if (!Tile::kAnyRow) prefetch_in_bulk(row, tile);
  }

  SPECDEC_INLINE void start_reading(const FirstRows& rows, const History& history, Tile& tile,
                                    Extras& extras) const {
    load(tile, p_at(rows.p), first_stripe_);
    load_extras(rows.allowed, history, first_stripe_, extras);
    // With a reader for every stripe, the batch is small, and latency is all that counts.
    if (stripe_step_ < stripe_count(size())) return;
    prefetch(p_at(rows.p), first_stripe_ + kStripes);
    if (Traits::kTakesQ && rows.q) prefetch(q_at(rows.q), first_stripe_);
  }

  // Calls `action(tile, logits)` for this warp's share of the tiles of p that the pass wants, and
  // that pass `test(tile)`.
  template <class Test, class Action>
  SPECDEC_INLINE void each_wanted_tile(Test test, Action action) const {
    const Command& o = command();
    const Row row = p_at(o.p);
    const int readers = min(stripe_step_, stripe_count(size()));  // the others take no part
    int i = first_stripe_;
#pragma unroll 1
    for (int first = 0; first * kTileSize < size(); first += kStripes, i -= o.wanted_count) {
#pragma unroll 1
      for (; i < o.wanted_count; i += readers) {
        const int index = first + o.wanted[i];
        if (index * kTileSize >= size() || !test(index)) continue;
        if (i + readers < o.wanted_count) prefetch(row, first + o.wanted[i + readers]);
        Tile tile;
        Extras extras{};
        load(tile, row, index);
        load_extras(o.allowed, history(), index, extras);
        tile.settle(row, index);
        if (is_masked()) tile.keep(places_allowed(extras.mask));
        auto&& logits = editable(tile);
        edit(logits, index, extras.seen);
        action(index, logits);
      }
    }
  }

  const Batch& batch_;
  SharedStorage<Traits::kFilters>& shared_;
  EditRoom* const staging_;
  int first_stripe_, stripe_step_;
  int turn_ = 0;
};

}  // namespace specdec::cuda
