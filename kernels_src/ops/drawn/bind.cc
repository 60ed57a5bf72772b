#include "abi/ops.h"
#include "ffi/drawn.h"
#include "ffi/tokens.h"
#include "ops/drawn/args.h"

namespace specdec {
namespace {

// `draw_children` has checked the inputs.
void keep_rows(const fields::keep_rows& f) {
  const Argument &logits = f.draft_logits, &out = f.out_log_weights;
  const int64_t requests = logits.size(0), rows = logits.size(1);
  const bool has_settings_by_slot = f.temperature.is_tensor() && f.temperature.rank() > 0;
  const int64_t slots = !f.slots.is_given()    ? requests
                        : has_settings_by_slot ? f.temperature.size(0)
                                               : out.size(0);
  if (out.rank() != 3 || out.size(0) != slots || out.size(2) < logits.size(2))
    out.bad_shape("[" + std::to_string(slots) + ", nodes, at least " +
                  std::to_string(logits.size(2)) + "]");
  const Output<float> cells = out.output<float>({slots, out.size(1), out.row().size});
  Setting temperatures = f.temperature.reals();
  if (has_settings_by_slot) temperatures.stride = f.temperature.stride(0);
  const KeepRows task{{logits.row(), logits.stride(0), logits.stride(1)},
                      int(rows),
                      f.nodes.ids_for_each(requests, rows),
                      f.slots.ids_or_null(),
                      temperatures,
                      f.drafts.pointer(),
                      int(f.drafts.size(2)),
                      f.drafting.as<Drafting>(),
                      f.is_store.as<bool>(),
                      slots,
                      int(lesser<int64_t>(out.size(1), kMaxNodes)),
                      out.row().size,
                      {cells.data, cells.stride, out.stride(1), cells.step},
                      drawn_like(f.out_drawn, out)};
  f.in.apply(task, requests * rows * tile_count(task.size));
}

void restore_drafts(const fields::restore_drafts& f) {
  RestoreDrafts task{};
  const Argument& q = f.log_weights.is_given() ? f.log_weights : f.draft_ids;
  const bool is_tree = f.is_tree.as<bool>();
  is_tree ? read_tokens_with_root(f.marked, task) : read_chain_tokens(f.marked, task);
  task.marked = task.tokens;
  is_tree ? read_tokens_with_root(f.tokens, task) : read_chain_tokens(f.draft_tokens, task);
  if (is_tree) task.parents = f.parents.ids_for_each(task.requests, task.nodes);
  task.drafting = is_tree ? f.drafting.as<Drafting>() : Drafting::kWithReplacement;
  if (f.cu_rows.is_given()) f.cu_rows.expect_shape({task.requests + 1});
  if (f.slots.is_given()) f.slots.expect_shape({task.requests});
  task.cu_rows = f.cu_rows.ids_or_null(), task.packed_rows = f.target_logits.size(0);
  task.slots = f.slots.ids_or_null();
  task.slot_count = f.slots.is_given() ? q.size(0) : task.requests;
  q.expect_shape({task.slot_count, task.nodes - !is_tree, q.size(-1)});
  task.drawn = drawn_like(f.drawn, q);
  f.in.apply(task, task.requests);
}

}  // namespace
}  // namespace specdec

SPECDEC_EXPORT(keep_rows)
SPECDEC_EXPORT(restore_drafts)
