// The exports behind the vLLM plugin.
#include "abi/engines.h"
#include "engines/vllm/tasks.h"
#include "ops/verify/call.h"

namespace specdec {
namespace {

Ids at_least(const Argument& argument, int64_t size) {
  if (argument.rank() != 1 || argument.size(0) < size)
    argument.bad_shape("[at least " + std::to_string(size) + "]");
  return argument.ids();
}

struct CheckedBatch : VllmBatch {
  int64_t requests, items;  // of the batch, and of the launch

  explicit CheckedBatch(const fields::VllmBatch& f) {
    if (f.logits.rank() != 2) f.logits.bad_shape("[rows, V]");
    requests = f.idx_mapping.size(0), rows = f.logits_indices.size(0);
    inputs = f.input_ids.size(0), slot_count = f.prefill_len.size(0);
    slots = f.idx_mapping.ids(), prefill_lens = at_least(f.prefill_len, 1);
    row_inputs = at_least(f.logits_indices, 1), input_ids = at_least(f.input_ids, rows);
    positions = at_least(f.positions, inputs);
    cu_rows = at_least(f.cu_num_logits, requests + 1);
    seq_lens = at_least(f.seq_lens, requests);
    items = f.requests.is_given() ? f.requests.size(0) : requests;
    chosen = f.requests.ids_or_null(), copy_rows = f.copy_rows.ids_or_null();
  }

  void expect_own_logits(const Argument& logits) const {
    logits.expect_shape({rows, logits.size(1)});
  }
};

// The tensors of vLLM's `LogprobsTensors`. Column 0 is that of the emitted token.
void read_description(const fields::vllm_verify& f, int64_t rows, LogprobArgs& out) {
  out = {true, f.logprobs_of.as<LogprobsOf>(), f.top.as<int>()};
  const Argument& ids = f.logprob_token_ids;
  const int64_t columns = greater<int64_t>(ids.size(-1), 1 + out.top);
  rows = greater(rows, ids.size(0));
  ids.expect_shape({rows, columns});
  const Output<float> values = f.logprobs.output<float>({rows, columns});
  out.top_ids = {ids.ids()};
  out.top_ids.entries.data += ids.stride(1);
  out.logprobs = values;
  out.top_logprobs = {values.data + values.step, values.stride, 0, values.step};
  out.ranks = {at_least(f.selected_token_ranks, rows)};
}

void read_q(const fields::vllm_verify& f, int64_t slot_count, Call& call) {
  const Argument& draft = f.draft_logits;
  call.read_setting(kDraftTemperature, f.draft_temperature);
  if (f.draft_ids.is_given()) return call.read_sparse_q(f.draft_ids, draft, call.args.nodes - 1);
  if (!draft.is_given()) return;
  const Row first = draft.row();
  draft.expect_shape(
      {f.row_mapping.is_given() ? draft.size(0) : slot_count, call.args.nodes - 1, first.size});
  call.args.draft = {first, draft.stride(0), draft.stride(1)};
  call.args.token_limit = greater(call.args.token_limit, first.size);
}

void vllm_verify(const fields::vllm_verify& f) {
  Call call(f.in);
  const CheckedBatch batch(f.batch);
  if (!batch.copy_rows.data) batch.expect_own_logits(call.logits);
  call.args.requests = batch.items;
  call.args.nodes = f.batch.columns.as<int>();
  call.args.target = {call.logits.row(), 0, call.logits.stride(0)};
  call.args.token_limit = call.args.target.first.size;
  call.args.drafting = Drafting::kWithReplacement;
  call.args.rule = f.rule.as<Rule>();
  call.set_slot_count(batch.slot_count);
  call.read_settings(f.settings);
  read_q(f, batch.slot_count, call);
  call.read_tuner(f.lessons);

  VllmArgs args{call.args, batch};
  args.takes_general_kernel = batch.copy_rows.data && args.has_q();
  if (args.has_edits) args.list_lengths = f.list_lengths.ids_for_each(batch.slot_count, 2);
  if (f.row_mapping.is_given()) {
    args.draft_rows = f.draft_logits.size(0);
    args.draft_row_of_slot = at_least(f.row_mapping, batch.slot_count);
    args.slot_of_draft_row = at_least(f.inverse_row_mapping, args.draft_rows);
  }
  if (args.nodes > kMaxNodes)
    f.sampled.bad_shape("[B, K + 1] with K at most " + std::to_string(kMaxNodes - 1));
  args.sampled = f.sampled.ids_for_each(batch.requests, args.nodes);
  args.num_sampled = f.num_sampled.output<int32_t>({batch.requests});
  args.num_rejected = f.num_rejected.output<int32_t>({batch.requests});
  args.row_tokens = f.row_tokens.ids_or_null();
  args.faults = f.faults.output<int32_t>({batch.slot_count, 2});
  if (f.is_described.is_given()) {
    args.is_described = at_least(f.is_described, batch.slot_count);
    read_description(f, batch.rows, args.logprobs);
  }
  if (args.described) args.teaches = at_least(f.teaches, batch.slot_count);
  call.read_notes(f.notes, args);
  if (batch.items > 0) run(args, f.in.launch());
}

void vllm_admit(const fields::vllm_admit& f) {
  const Argument& counts = f.output_bin_counts;
  const int64_t slots = f.history.size(0), size = counts.size(-1);
  if (counts.size(0) != slots || tile_count(size) != f.history.size(1))
    counts.bad_shape("[slots, V], like the history");
  f.prompt_bin_mask.expect_shape({slots, (size + 31) / 32});
  f.in.apply(VllmAdmission{f.slots.ids(), counts.ids(), f.prompt_bin_mask.ids(),
                           at_least(f.prefill_len, slots), f.counted.output<int32_t>({slots}),
                           slots, int(size), f.history.history()},
             f.slots.size(0) * f.history.size(1));
}

void vllm_catch_up(const fields::vllm_catch_up& f) {
  const Argument& texts = f.all_token_ids;
  const int64_t slots = f.history.size(0);
  texts.expect_shape({slots, texts.size(-1)});
  f.in.apply(VllmCatchUp{f.idx_mapping.ids(), texts.ids(), at_least(f.total_len, slots),
                         at_least(f.is_penalised, slots), f.counted.output<int32_t>({slots}), slots,
                         int(texts.size(1)), f.vocabulary_size.as<int>(), f.history.history()},
             f.idx_mapping.size(0));
}

void vllm_copy(const fields::vllm_copy& f) {
  const Argument& logits = f.batch.logits;
  const CheckedBatch batch(f.batch);
  batch.expect_own_logits(logits);
  const VllmCopy task{batch,
                      {logits.row(), 0, logits.stride(0)},
                      f.batch.columns.as<int>(),
                      f.copy.data(),
                      f.copy.width() == 4,
                      f.out_slots.ids(),
                      f.out_sources.ids(),
                      f.out_row_slots.ids(),
                      f.out_depths.ids(),
                      f.out_input_ids.ids(),
                      f.out_positions.ids()};
  f.in.apply(task, batch.items * task.nodes * tile_count(task.logits.first.size));
}

}  // namespace
}  // namespace specdec

SPECDEC_EXPORT(vllm_verify)
SPECDEC_EXPORT(vllm_admit)
SPECDEC_EXPORT(vllm_catch_up)
SPECDEC_EXPORT(vllm_copy)
