// The exports behind the SGLang plugin. It makes the outputs itself.
#include "engines/sglang/args.h"
#include "ffi/task_call.h"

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

void parents(PackedArgs values) {
  TaskCall call(values, "retrieve_next_token");
  const Argument &children = call.main, siblings = call.next("retrieve_next_sibling");
  const int64_t requests = children.size(0), nodes = children.size(1);
  siblings.expect_shape({requests, nodes});
  call.apply(SglangParents{int(nodes), children.ids(), siblings.ids(), call.own()}, requests);
}

void penalties(PackedArgs values) {
  TaskCall call(values, "counts");
  const Argument &counts = call.main, lengths = call.next("lens"), parameters = call.next("params"),
                 stops = call.next("stop_token_ids"), requests = call.next("rows"),
                 indices = call.next("penalty_indices");
  const Argument history = call.next_written("the history");
  const int64_t capacity = counts.size(0), size = counts.size(1), batch = history.size(0);
  indices.expect_shape({requests.size(0)});
  call.apply(
      SglangPenalties{requests.ids(), indices.ids(), int(requests.size(0)), capacity, batch,
                      int(size), int(stops.size(1)), table_of<int32_t>(counts, {capacity, size}),
                      table_of<int32_t>(lengths, {capacity}),
                      table_of<int32_t>(parameters, {4, capacity}),
                      table_of<int64_t>(stops, {capacity, stops.size(1)}), history.history(),
                      call.own(), call.own()},
      batch * history.size(1));
}

SglangResult read_result(TaskCall& call) {
  return {int(call.main.size(1)),
          reinterpret_cast<const int32_t*>(call.main.data()),
          call.own(),
          call.own(),
          call.own(),
          call.own()};
}

void tree_outputs(PackedArgs values) {
  TaskCall call(values, "tokens");
  const int requests = int(call.main.size(0));
  call.apply(SglangTreeOutputs{read_result(call), requests, call.next_as<int>(), call.own(),
                               call.own(), call.own(), call.own()},
             requests);
}

void block_outputs(PackedArgs values) {
  TaskCall call(values, "tokens");
  const int requests = int(call.main.size(0));
  const SglangResult result = read_result(call);
  const Argument lengths = call.next("cutoff_verify_lens");
  if (lengths.is_given()) lengths.expect_shape({requests});
  call.apply(SglangBlockOutputs{result, requests, lengths.is_given() ? lengths.ids() : Ids{},
                                call.own(), call.own<int64_t>(), call.own()},
             requests);
}

}  // namespace
}  // namespace specdec

SPECDEC_EXPORT(parents)
SPECDEC_EXPORT(penalties)
SPECDEC_EXPORT(tree_outputs)
SPECDEC_EXPORT(block_outputs)
