// The exports behind the vLLM plugin. It makes the outputs and the lists of requests itself.
#include "engines/vllm/tasks.h"

#include "ops/verify/call.h"

namespace specdec {
namespace {

Ids ids_or_null(const Argument& argument) { return argument.is_given() ? argument.ids() : Ids{}; }

Ids at_least(const Argument& argument, int64_t size) {
  if (argument.rank() != 1 || argument.size(0) < size)
    argument.bad_shape("[at least " + std::to_string(size) + "]");
  return argument.ids();
}

struct CheckedBatch : VllmBatch {
  int64_t requests, items;  // of the batch, and of the launch

  explicit CheckedBatch(Arguments& call) {
    if (call.main.rank() != 2) call.main.bad_shape("[rows, V]");
    const Argument own_slots = call.next("idx_mapping"), indices = call.next("logits_indices"),
                   ids = call.next("input_ids"), lens = call.next("prefill_len");
    requests = own_slots.size(0), rows = indices.size(0);
    inputs = ids.size(0), slot_count = lens.size(0);
    slots = own_slots.ids(), prefill_lens = at_least(lens, 1);
    row_inputs = at_least(indices, 1), input_ids = at_least(ids, rows);
    positions = at_least(call.next("positions"), inputs);
    cu_rows = at_least(call.next("cu_num_logits"), requests + 1);
    seq_lens = at_least(call.next("seq_lens"), requests);
    const Argument list = call.next("requests");
    items = list.is_given() ? list.size(0) : requests;
    chosen = ids_or_null(list), copy_rows = ids_or_null(call.next("cu_rows"));
  }

  void expect_own_logits(const Argument& logits) const {
    logits.expect_shape({rows, logits.size(1)});
  }
};

// The tensors of vLLM's `LogprobsTensors`. Column 0 is that of the emitted token.
void read_description(Arguments& call, int64_t rows, LogprobArgs& out) {
  const Argument ids = call.next_written("logprob_token_ids");
  const int64_t columns = greater<int64_t>(ids.size(-1), 1 + out.top);
  rows = greater(rows, ids.size(0));
  ids.expect_shape({rows, columns});
  const Output<float> values = call.next_output<float>("logprobs", {rows, columns});
  out.top_ids = {ids.ids()};
  out.top_ids.entries.data += ids.stride(1);
  out.logprobs = values;
  out.top_logprobs = {values.data + values.step, values.stride, 0, values.step};
  out.ranks = {at_least(call.next_written("selected_token_ranks"), rows)};
}

void verify(PackedArgs values) {
  Call call(values, "logits");
  const CheckedBatch batch(call);
  if (!batch.copy_rows.data) batch.expect_own_logits(call.logits);
  call.args.requests = batch.items;
  call.args.nodes = call.next_as<int>();
  call.args.target = {call.logits.row(), 0, call.logits.stride(0)};
  call.args.token_limit = call.args.target.first.size;
  call.args.drafting = Drafting::kWithReplacement;
  call.args.rule = call.next_as<bool>() ? Rule::kBlock : Rule::kToken;
  call.read_settings_of_slots(batch.slot_count);
  const Argument draft = call.next("draft_logits"), mapping = call.next("row_mapping");
  if (const Argument ids = call.next("draft_ids"); ids.is_given()) {
    call.read_sparse_q(ids, draft, call.args.nodes - 1);
  } else if (draft.is_given()) {
    const int64_t rows = mapping.is_given() ? draft.size(0) : batch.slot_count;
    const Row first = draft.row();
    draft.expect_shape({rows, call.args.nodes - 1, first.size});
    call.args.draft = {first, draft.stride(0), draft.stride(1)};
    call.args.token_limit = greater(call.args.token_limit, first.size);
  }
  const Argument owners = call.next("inverse_row_mapping");
  call.read_setting(kDraftTemperature, call.next("draft_temperature"));

  VllmArgs args{call.args, batch};
  args.takes_general_kernel = batch.copy_rows.data && args.has_q();
  const Argument lengths = call.next("list_lengths"), described = call.next("is_described");
  if (args.has_edits) args.list_lengths = lengths.ids_for_each(batch.slot_count, 2);
  if (described.is_given()) {
    args.is_described = at_least(described, batch.slot_count);
    args.logprobs = {true, LogprobsOf(call.next_as<int>()), call.next_as<int>()};
  }
  if (mapping.is_given()) {
    args.draft_rows = draft.size(0);
    args.draft_row_of_slot = at_least(mapping, batch.slot_count);
    args.slot_of_draft_row = at_least(owners, args.draft_rows);
  }
  const Argument sampled = call.next_written("sampled");
  if (args.nodes > kMaxNodes)
    sampled.bad_shape("[B, K + 1] with K at most " + std::to_string(kMaxNodes - 1));
  args.sampled = sampled.ids_for_each(batch.requests, args.nodes);
  args.num_sampled = call.next_output<int32_t>("num_sampled", {batch.requests});
  args.num_rejected = call.next_output<int32_t>("num_rejected", {batch.requests});
  args.row_tokens = ids_or_null(call.next_written("row_tokens"));
  args.faults = call.next_output<int32_t>("faults", {batch.slot_count, 2});
  if (described.is_given()) read_description(call, batch.rows, args.logprobs);
  call.read_notes(args);
  if (batch.items > 0) run(args, call.launch());
}

void admit(PackedArgs values) {
  Arguments call(values, "the new slots");
  const Argument counts = call.next("output_bin_counts"), bits = call.next("prompt_bin_mask"),
                 lengths = call.next("prefill_len"), table = call.next_written("the history");
  const int64_t slots = table.size(0), size = counts.size(-1);
  if (counts.size(0) != slots || tile_count(size) != table.size(1))
    counts.bad_shape("[slots, V], like the history");
  bits.expect_shape({slots, (size + 31) / 32});
  const VllmAdmission task{call.main.ids(),
                           counts.ids(),
                           bits.ids(),
                           at_least(lengths, slots),
                           call.next_output<int32_t>("counted", {slots}),
                           slots,
                           int(size),
                           table.history()};
  const int64_t items = call.main.size(0) * table.size(1);
  if (items > kMaxRequests) call.main.bad_value(too_many_rows());
  if (items > 0) run(task, items, call.launch());
}

void catch_up(PackedArgs values) {
  Arguments call(values, "idx_mapping");
  const Argument texts = call.next("all_token_ids"), lengths = call.next("total_len"),
                 penalised = call.next("is_penalised");
  const int size = call.next_as<int>();
  const Argument table = call.next_written("the history");
  const int64_t slots = table.size(0);
  texts.expect_shape({slots, texts.size(-1)});
  const VllmCatchUp task{call.main.ids(),
                         texts.ids(),
                         at_least(lengths, slots),
                         at_least(penalised, slots),
                         call.next_output<int32_t>("counted", {slots}),
                         slots,
                         int(texts.size(1)),
                         size,
                         table.history()};
  if (call.main.size(0) > 0) run(task, call.main.size(0), call.launch());
}

void copy_requests(PackedArgs values) {
  Arguments call(values, "logits");
  const CheckedBatch batch(call);
  batch.expect_own_logits(call.main);
  VllmCopy step{batch, {call.main.row(), 0, call.main.stride(0)}, call.next_as<int>()};
  const Argument copy = call.next_written("copy");
  step.copy = copy.data(), step.widens = copy.width() == 4;
  for (Ids* output : {&step.out_slots, &step.out_sources, &step.out_row_slots, &step.out_depths,
                      &step.out_input_ids, &step.out_positions}) {
    *output = call.next("an output").ids();
  }
  const int64_t items = batch.items * step.nodes * tile_count(step.logits.first.size);
  if (items > kMaxRequests) call.main.bad_value(too_many_rows());
  if (items > 0) run(step, items, call.launch());
}

}  // namespace
}  // namespace specdec

SPECDEC_EXPORT(verify)
SPECDEC_EXPORT(admit)
SPECDEC_EXPORT(catch_up)
SPECDEC_EXPORT(copy_requests)
