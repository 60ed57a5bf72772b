// vLLM's model runner as a layout of a verification: its batch is read in place and its outputs are
// written directly, so a step takes one launch. The walk and the passes are those of
// `verify_chain`.
#pragma once

#include "ops/logprobs/describe.h"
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

  // With edits, by slot: the lengths of its lists of biases and of stop tokens, which are not
  // padded. The setting `min_tokens` is the least length of the whole text, with its prompt.
  Ids list_lengths;
  Ids is_described;  // with `logprobs`, by slot
  Ids teaches;       // with a tuner, by slot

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

// `length` is that of the slot's text so far.
template <class Lanes>
SPECDEC_INLINE void read_edits(const VllmArgs& args, int64_t slot, int64_t length, Node* nodes,
                               bool is_spoiled, SettingValues& values, Edits& edits) {
  EditTables tables = args.edit_tables;
  if (args.has_edits) {
    tables.biased.count = lesser<uint32_t>(tables.biased.count, args.list_lengths.get(slot, 0));
    tables.stops.count = lesser<uint32_t>(tables.stops.count, args.list_lengths.get(slot, 1));
  }
  values.integer[kMinTokens] -= length;
  read_edits<Lanes>(args, tables, args.target.first.size, slot, nodes, is_spoiled, values, edits);
}

// Also fills `nodes`, and `edits` if the settings for those are among `names`. `settings_of(slot)`
// gives a source of `SettingValues`.
template <class Lanes, class Settings>
SPECDEC_INLINE Request read_request(const VllmArgs& args, int64_t item, Node* nodes, Edits* edits,
                                    Settings settings_of, uint32_t names) {
  const VllmBatch& batch = args.batch;
  const int64_t index = batch.request_of(item);
  const Number seq_len = batch.seq_lens.at(index, 0).load();
  Span span = batch.span_of(index, args.nodes);
  const int64_t slot = span.slot;
  const auto settings = settings_of(slot);
  const bool has_edits = names >> kMinTokens & 1;
  const bool is_spoiled = has_edits && args.edit_tables.history.is_spoiled(slot);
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

  SettingValues values(settings, names);
  if (has_edits)
    read_edits<Lanes>(args, slot, position.integer() + 1, nodes, is_spoiled, values, *edits);
  if (batch.copy_rows.data) span.first_row = batch.copy_rows.get(item, 0);
  Request request(args, item, span, values);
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

// The outputs of `logprobs` have a row for each row of logits. Only those of the emitted tokens of
// described slots are written.
SPECDEC_INLINE Emitted emitted_at(const VllmArgs& args, int64_t item, int depth) {
  const int64_t index = args.batch.request_of(item);
  const Span span = args.batch.span_of(index, args.nodes);
  const bool is_wanted = (depth < lesser(span.rows, *args.num_sampled.at(index, 0))) &
                         (args.is_described.get(span.slot, 0) != 0);
  return {is_wanted ? int(args.sampled.get(index, depth)) : kNone, depth, span.first_row + depth,
          0};
}

// vLLM's list starts with the emitted token. It becomes a dictionary, so where too few tokens are
// possible it goes on with other real ids. Those are below `top` squared.
template <class Lanes>
SPECDEC_INLINE void complete_description(const VllmArgs& args, const Emitted& emitted) {
  if (emitted.token < 0) return;
  const Ids ids = args.logprobs.top_ids.entries.of_row(emitted.row);
  const int top = args.logprobs.top;
  const int end = Lanes::first(0, top, [&](int i) { return ids.get(0, i) == kNone; });
  Lanes::each(1, [&](int) { ids.set(0, -1, emitted.token); });
  Lanes::each(end == kNone ? 0 : top - end, [&](int i) {
    int unused = end + i;
    for (bool is_taken = true; is_taken; unused += is_taken * top) {
      is_taken = false;
      SPECDEC_NO_UNROLL
      for (int listed = 0; listed < end; ++listed) is_taken |= ids.get(0, listed) == unused;
    }
    ids.set(0, end + i, unused);
  });
}

inline int64_t prepare_lessons(VllmArgs& args) {
  args.is_described = args.teaches;
  return sizeof(DescribedRow);
}

void run(const VllmArgs& args, const Launch& launch);

}  // namespace specdec
