// vLLM's model runner as a layout of a verification: its batch is read in place and its outputs are
// written directly, so a step takes one launch. The walk and the passes are those of
// `verify_chain`.
#pragma once

#include "ops/verify/verifier.h"

namespace specdec {

// The tensors of vLLM's `InputBatch`, and which of its requests a launch is about.
struct VllmBatch {
  Ids cu_rows, slots, seq_lens;  // by request
  Ids row_inputs;                // by row of logits: its index in the next two
  Ids input_ids, positions;
  Ids prefill_lens;  // by slot
  int64_t rows, inputs, slot_count;
  Ids chosen;     // the launch's requests, or null for all
  Ids copy_rows;  // if given, where their rows start in a copy that holds only them, and the end

  SPECDEC_INLINE int64_t request_of(int64_t item) const {
    return chosen.data ? chosen.get(item, 0) : item;
  }

  // In the batch's own logits. With adaptive verification, only the device knows this.
  SPECDEC_INLINE Span span_of(int64_t request, int most_rows) const {
    const Number slot_cell = slots.at(request, 0).load(), first = cu_rows.at(request, 0).load(),
                 last = cu_rows.at(request + 1, 0).load();
    const int64_t slot = slot_cell.integer(), begin = first.integer(), end = last.integer();
    const bool valid = (uint64_t(slot) < uint64_t(slot_count)) & (0 <= begin) & (begin < end) &
                       (end <= rows) & (end - begin <= most_rows);
    return valid ? Span{begin, slot, int(end - begin)} : Span{0, 0, 0};
  }

  // A request's rows belong to consecutive inputs.
  SPECDEC_INLINE int64_t first_input(const Span& span) const {
    return greater<int64_t>(lesser(row_inputs.get(span.first_row, 0), inputs - span.rows), 0);
  }
};

// `settings` go by slot. `cu_rows`, `slots`, `tokens` and the outputs of the base are not used.
struct VllmArgs : VerifyArgs {
  VllmBatch batch;

  // With batch-sharded sampling, each slot's row of `draft`, and the slot that last wrote each row.
  Ids draft_row_of_slot, slot_of_draft_row;
  int64_t draft_rows;

  Ids sampled;  // [requests, nodes], padded with -1
  Output<int32_t> num_sampled, num_rejected;
  Ids row_tokens;          // if given, receives the token emitted at each row of logits
  Output<int32_t> faults;  // by slot: how many steps were flagged, and all their flags
};

// In `args.target`.
SPECDEC_INLINE Span span_of(const VllmArgs& args, int64_t item) {
  Span span = args.batch.span_of(args.batch.request_of(item), args.nodes);
  if (args.batch.copy_rows.data) span.first_row = args.batch.copy_rows.get(item, 0);
  return span;
}

// Also fills `nodes`. `settings_of(slot)` gives a source of `SettingValues`, of which `names` are
// read.
template <class Lanes, class Settings>
SPECDEC_INLINE Request read_request(const VllmArgs& args, int64_t item, Node* nodes,
                                    Settings settings_of, uint32_t names) {
  const VllmBatch& batch = args.batch;
  const int64_t index = batch.request_of(item);
  const Number seq_len = batch.seq_lens.at(index, 0).load();
  Span span = batch.span_of(index, args.nodes);
  const auto settings = settings_of(span.slot);
  const Number prefill_len = batch.prefill_lens.at(span.slot, 0).load();
  const int64_t input = batch.first_input(span);
  const Number position = batch.positions.at(input, 0).load();

  // A row of a sharded draft cache may belong to another rank, or have gone to another request.
  int drafts = span.rows - 1;
  if (args.draft_row_of_slot.data) {
    const int64_t row = args.draft_row_of_slot.get(span.slot, 0);
    const bool is_own = uint64_t(row) < uint64_t(args.draft_rows) &&
                        args.slot_of_draft_row.get(row, 0) == span.slot;
    span.slot = is_own ? row : 0;
    if (!is_own) drafts = 0;
  }
  Lanes::each(args.nodes, [&](int n) {
    const bool exists = n > 0 && n <= drafts;
    const int64_t token = exists ? batch.input_ids.get(input + n, 0) : Node::kUnused;
    // The drafts of a step that starts inside the prompt are placeholders.
    const bool is_draft = position.integer() >= prefill_len.integer();
    fill_node(args, n, n == 0 ? 0 : is_draft ? token : Node::kUnused, n - 1, nodes[n]);
  });

  if (batch.copy_rows.data) span.first_row = batch.copy_rows.get(item, 0);
  Request request(args, item, span, {settings, names});
  request.offset = position.integer() + 1;
  // Until its last chunk, a prefill emits nothing, and so needs no row.
  if (span.rows > 0 && seq_len.integer() < prefill_len.integer()) request.span.rows = 0;
  return request;
}

template <class Passes>
SPECDEC_INLINE void write_result(const VllmArgs& args, const Request& request,
                                 const Verifier<Passes>& verifier) {
  const int64_t index = args.batch.request_of(request.index);
  const int rows = request.span.rows, status = verifier.status();
  const int count = rows > 0 || status & kBadLayout ? verifier.accepted() + 1 : 0;
  Passes::Lanes::each(args.nodes, [&](int depth) {
    const int token = verifier.emitted_token(depth);
    args.sampled.set(index, depth, token);
    if (args.row_tokens.data && depth < lesser(count, rows))
      args.row_tokens.set(args.batch.cu_rows.get(index, 0) + depth, 0, token);
    if (depth > 0) return;
    args.num_sampled.put(index, 0, count);
    args.num_rejected.put(index, 0, greater(rows - count, 0));
    if (status == 0) return;
    const int64_t slot = args.batch.span_of(index, args.nodes).slot;
    *args.faults.at(slot, 1) |= status;
    *args.faults.at(slot, 0) += 1;
  });
}

// A task, as in cuda/runtime/for_each_item.cuh, that copies the chosen requests out of a batch for
// vLLM's own code. An item is one tile of one of the `nodes` rows that a request can have.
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

void run(const VllmArgs& args, const Launch& launch);
void run(const VllmCopy& copy, int64_t items, const Launch& launch);

}  // namespace specdec
