// The plugin's bookkeeping, as tasks (see cuda/runtime/for_each_item.cuh).
#pragma once

#include <variant>

#include "engines/vllm/args.h"

namespace specdec {

// Copies the chosen requests out of a batch for vLLM's own code.
// An item is one tile of one of the `nodes` rows that a request can have.
//
// The host may have left a request more rows than it has. Those repeat its last row, under a
// placeholder draft.
struct VllmCopy {
  VllmBatch batch;
  Rows logits;
  int nodes;
  char* copy;   // contiguous
  bool widens;  // to float32; otherwise the copy has the 16-bit dtype of the logits
  Ids out_slots;
  // By row of the copy. A row's source is its row in the batch, or `batch.rows` if it has none.
  Ids out_sources, out_row_slots, out_depths, out_input_ids, out_positions;

  template <class Lanes>
  SPECDEC_INLINE void apply(int64_t item) const {
    const int size = logits.first.size;
    const uint32_t tiles = tile_count(size), node = uint32_t(item) / tiles;
    const int tile = uint32_t(item) % tiles, depth = node % nodes, chosen = node / nodes;
    const int64_t row = batch.copy_rows.get(chosen, 0) + depth;
    if (row >= batch.copy_rows.get(chosen + 1, 0)) return;
    const Span span = batch.span_of(batch.request_of(chosen), nodes);
    const int own_depth = greater(lesser(depth, span.rows - 1), 0);
    const Row source = logits.at(0, span.first_row + own_depth);
    Lanes::each(kLanes, [&](int lane) {
      copy_lane(source, tile * kTileSize + lane, row * size);
      if (tile == 0 && lane == 0) describe(chosen, row, span, depth, own_depth);
    });
  }

 private:
  // All loads come first, so that they are in flight together.
  SPECDEC_INLINE void copy_lane(const Row& source, int first_token, int64_t start) const {
    uint32_t bits[kLaneSize];
    SPECDEC_UNROLL
    for (int i = 0; i < kLaneSize; ++i) bits[i] = source.load(first_token + i * kLanes);
    SPECDEC_UNROLL
    for (int i = 0; i < kLaneSize; ++i) {
      const int token = first_token + i * kLanes;
      if (token >= source.size) break;
      if (widens) reinterpret_cast<float*>(copy)[start + token] = source.decode(bits[i]);
      if (!widens) reinterpret_cast<uint16_t*>(copy)[start + token] = uint16_t(bits[i]);
    }
  }

  SPECDEC_INLINE void describe(int chosen, int64_t row, const Span& span, int depth,
                               int own_depth) const {
    const int64_t input = batch.first_input(span), position = batch.positions.get(input, 0);
    const bool exists = depth < span.rows;
    const bool is_placeholder = depth > 0 && position < batch.prefill_lens.get(span.slot, 0);
    if (depth == 0) out_slots.set(chosen, 0, span.slot);
    out_sources.set(row, 0, exists ? span.first_row + depth : batch.rows);
    out_row_slots.set(row, 0, span.slot);
    out_depths.set(row, 0, depth);
    out_input_ids.set(row, 0,
                      exists && !is_placeholder ? batch.input_ids.get(input + depth, 0) : -1);
    out_positions.set(row, 0, position + own_depth);
  }
};

// Starts the histories of the penalised requests that vLLM has just admitted, from the dense tables
// that it has made of their texts. An item is a tile of one of those slots.
struct VllmAdmission {
  Ids slots;
  Ids counts, prompt_bits, prefill_lens;  // by slot
  Output<int32_t> counted;                // as in `VllmCatchUp`
  int64_t slot_count;
  int vocabulary_size;
  History table;

  template <class Lanes>
  SPECDEC_INLINE void apply(int64_t item) const {
    const int tile = uint32_t(item) % table.tile_count;
    const int64_t slot = slots.get(uint32_t(item) / table.tile_count, 0);
    if (uint64_t(slot) >= uint64_t(slot_count)) return;
    table.of_slot(slot).fill_tile<Lanes>(tile, vocabulary_size, [&](int token) {
      return Seen::of(counts.get(slot, token), prompt_bits.get(slot, token / 32) >> token % 32 & 1);
    });
    if (tile == 0) Lanes::store(*counted.at(slot, 0), int32_t(prefill_lens.get(slot, 0)));
  }
};

// Counts the tokens that vLLM has added to the texts of penalised slots since they were last
// counted, whichever sampler drew them. An item is a request, and no two have the same slot.
struct VllmCatchUp {
  Ids slots;
  Ids texts, lengths, is_penalised;  // by slot
  Output<int32_t> counted;           // by slot: the length at which its history stands
  int64_t slot_count;
  int most_length, vocabulary_size;
  History table;

  template <class Lanes>
  SPECDEC_INLINE void apply(int64_t item) const {
    const int64_t slot = slots.get(item, 0);
    if (uint64_t(slot) >= uint64_t(slot_count) || !is_penalised.get(slot, 0)) return;
    const int first = *counted.at(slot, 0), end = lesser<int>(lengths.get(slot, 0), most_length);
    const History history = table.of_slot(slot);
    history.count_all<Lanes>(
        end - first, vocabulary_size, [&](int i) { return texts.get(slot, first + i); },
        [&] { history.tiles->is_spoiled = 1; });
    Lanes::store(*counted.at(slot, 0), end);
  }
};

using VllmTask = std::variant<VllmCopy, VllmAdmission, VllmCatchUp>;

void run(const VllmTask& task, int64_t items, const Launch& launch);

}  // namespace specdec
