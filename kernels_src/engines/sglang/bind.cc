// The exports behind the SGLang plugin.
#include "abi/engines.h"
#include "engines/sglang/args.h"

namespace specdec {
namespace {

// One of SGLang's tables, which are contiguous.
template <class T>
const T* table_of(const Argument& table, std::initializer_list<int64_t> sizes) {
  if (!table.has_dtype(kDLInt, 8 * sizeof(T)))
    table.bad_type("int" + std::to_string(8 * sizeof(T)));
  table.expect_shape(sizes);
  if (!tvm::ffi::IsContiguous(table.tensor())) table.bad_value("must be contiguous");
  return reinterpret_cast<const T*>(table.data());
}

void sglang_parents(const fields::sglang_parents& f) {
  const Argument &children = f.retrieve_next_token, &siblings = f.retrieve_next_sibling;
  const int64_t requests = children.size(0), nodes = children.size(1);
  siblings.expect_shape({requests, nodes});
  f.in.apply(SglangParents{int(nodes), children.ids(), siblings.ids(), f.parents.pointer()},
             requests);
}

void sglang_penalties(const fields::sglang_penalties& f) {
  const int64_t capacity = f.counts.size(0), size = f.counts.size(1), batch = f.out_history.size(0),
                stop_count = f.stop_tokens.size(1);
  f.indices.expect_shape({f.requests.size(0)});
  f.in.apply(
      SglangPenalties{
          f.requests.ids(), f.indices.ids(), int(f.requests.size(0)), capacity, batch, int(size),
          int(stop_count), table_of<int32_t>(f.counts, {capacity, size}),
          table_of<int32_t>(f.lengths, {capacity}), table_of<int32_t>(f.numbers, {4, capacity}),
          table_of<int64_t>(f.stop_tokens, {capacity, stop_count}), f.out_history.history(),
          f.out_numbers.pointer(), f.out_stop_tokens.pointer()},
      batch * f.out_history.size(1));
}

void sglang_draft_rows(const fields::sglang_draft_rows& f) {
  const Argument &logits = f.draft_logits, &ids = f.draft_ids, &drafts = f.draft_tokens;
  const int64_t requests = logits.size(0), rows = logits.rank() == 3 ? logits.size(1) : 1;
  f.slots.expect_shape({requests});
  if (drafts.is_given()) drafts.expect_shape({requests, drafts.size(1)});
  if (f.positions.is_given()) f.positions.expect_shape({requests});
  const SglangDraftRows task{{logits.row(), logits.stride(0), logits.stride(1)},
                             int(rows),
                             ids.is_given() ? IdLists{ids.ids(), ids.stride(1)} : IdLists{},
                             f.target_ids.ids_or_null(),
                             f.slots.ids(),
                             f.penalty_indices.ids(),
                             f.penalty_indices.size(0),
                             f.tables.pointer<SglangDraftRows::Tables>(),
                             drafts.ids_or_null(),
                             drafts.is_given() ? int(drafts.size(1)) : 0,
                             f.positions.ids_or_null()};
  f.in.apply(task, requests * rows * tile_count(logits.size(-1)));
}

SglangResult result_of(const fields::SglangResult& f) {
  const int nodes = int(f.tokens.size(1)), top = f.top_ids.is_given() ? int(f.top_ids.size(2)) : 0;
  return {nodes,
          f.tokens.pointer(),
          f.num_accepted.pointer(),
          f.num_emitted.pointer(),
          f.status.pointer(),
          f.faults.pointer(),
          top,
          f.top_ids.pointer(),
          f.top_logprobs.pointer<float>()};
}

void sglang_tree_outputs(const fields::sglang_tree_outputs& f) {
  const int requests = int(f.result.tokens.size(0));
  f.in.apply(
      SglangTreeOutputs{result_of(f.result), requests, f.depths.as<int>(), f.nodes.pointer(),
                        f.predict.pointer(), f.accept_index.pointer(), f.accept_lens.pointer()},
      requests);
}

void sglang_block_outputs(const fields::sglang_block_outputs& f) {
  const int requests = int(f.result.tokens.size(0));
  if (f.cutoff_verify_lens.is_given()) f.cutoff_verify_lens.expect_shape({requests});
  f.in.apply(
      SglangBlockOutputs{result_of(f.result), requests, f.cutoff_verify_lens.ids_or_null(),
                         f.accepted.pointer(), f.bonus.pointer<int64_t>(), f.trimmed.pointer()},
      requests);
}

}  // namespace
}  // namespace specdec

SPECDEC_EXPORT(sglang_parents)
SPECDEC_EXPORT(sglang_penalties)
SPECDEC_EXPORT(sglang_draft_rows)
SPECDEC_EXPORT(sglang_tree_outputs)
SPECDEC_EXPORT(sglang_block_outputs)
