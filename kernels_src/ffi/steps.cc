// Outputs here are made by specdec_jit itself, so only the caller's arguments are checked.
#include "ffi/launch.h"

namespace specdec {
namespace {

template <class T>
T* own(AnyView value) {
  const Argument tensor("an output", value);
  return tensor.is_given() ? reinterpret_cast<T*>(tensor.data()) : nullptr;
}

void launch(const Step& step, int64_t items, const Argument& main, bool pdl = false) {
  if (items > kMaxRequests) main.bad_value(too_many_rows());
  if (items > 0) run(step, items, launch_beside(main, pdl));
}

Setting read_start(const Argument& start, int64_t requests) {
  return start.one_each(start.integers(), requests);
}

void ancestry(AnyView parents_value, AnyView start, int64_t requests, AnyView positions,
              AnyView mask, AnyView bits) {
  const Argument parents("parents", parents_value);
  const int nodes = int(parents.size(-1));
  Ids ids = parents.ids();
  if (parents.rank() == 1) ids.stride = 0;
  launch(Ancestry{nodes, ids, read_start({"start", start, parents}, requests),
                  own<int64_t>(positions), own<bool>(mask), own<uint32_t>(bits)},
         requests * nodes, parents);
}

void compaction(AnyView path_value, AnyView start, AnyView cu_rows_value, AnyView source,
                AnyView destination, AnyView last_row) {
  const Argument path("nodes", path_value), cu_rows("cu_rows", cu_rows_value, path);
  const int64_t requests = path.size(0);
  if (cu_rows.is_given()) cu_rows.expect_shape({requests + 1});
  launch(Compaction{int(path.size(1)), path.ids(), cu_rows.is_given() ? cu_rows.ids() : Ids{},
                    read_start({"start", start, path}, requests), own<int64_t>(source),
                    own<int64_t>(destination), own<int64_t>(last_row)},
         requests, path);
}

void extract(AnyView source_value, AnyView buffer_value, AnyView rows_value, AnyView counts_value,
             AnyView starts_value, int64_t layer, AnyView status) {
  const Argument source("new_draft_tokens", source_value),
      buffer("draft_tokens_buffer", buffer_value, source),
      rows("tokens_gather_idx", rows_value, source), counts("top_k_list", counts_value, source),
      starts("draft_tokens_indices_cumsum", starts_value, source);
  const int64_t requests = source.size(0);
  if (buffer.rank() != 2 || buffer.size(0) < requests)
    buffer.bad_shape("[at least " + std::to_string(requests) + ", columns]");
  buffer.expect_writable();
  if (rows.rank() != 1 || rows.size(0) > kMaxNodes)
    rows.bad_shape("[E] with E at most " + std::to_string(kMaxNodes));
  counts.expect_shape({rows.size(0)});
  if (starts.rank() != 1 || layer < 0 || layer + 1 >= starts.size(0)) {
    starts.bad_shape("[layers + 1] with a layer for cur_draft_idx " + std::to_string(layer));
  }
  launch(Extraction{int(layer), int(rows.size(0)), int(source.size(1)), int(source.size(2)),
                    int(buffer.size(1)), source.ids(), source.stride(1), rows.ids(), counts.ids(),
                    starts.ids(), buffer.ids(), own<int32_t>(status)},
         requests, source);
}

void eagle_inputs(AnyView logits_value, AnyView tokens_value, AnyView lens_value,
                  AnyView paths_value, AnyView tokens, AnyView parents, AnyView first_paths,
                  AnyView cu_rows) {
  const Argument logits("logits", logits_value), drafts("draft_tokens", tokens_value, logits),
      lens("draft_lens", lens_value, logits), paths("paths", paths_value, logits);
  const int64_t requests = drafts.size(0), nodes = drafts.size(1) + 1;
  if (nodes > kMaxNodes) drafts.bad_shape("[B, N - 1] with N at most " + std::to_string(kMaxNodes));
  lens.expect_shape({requests});
  if (paths.rank() != 3 || paths.size(0) != requests || lesser(paths.size(1), paths.size(2)) < 1 ||
      greater(paths.size(1), paths.size(2)) > kMaxNodes) {
    paths.bad_shape("[" + std::to_string(requests) + ", N, P] with N and P from 1 to " +
                    std::to_string(kMaxNodes));
  }
  launch(EagleInputs{int(nodes), int(paths.size(1)), int(paths.size(2)), drafts.ids(), lens.ids(),
                     paths.ids(), paths.stride(1), own<int32_t>(tokens), own<int32_t>(parents),
                     own<int32_t>(first_paths), own<int64_t>(cu_rows)},
         requests * nodes, logits);
}

void eagle_outputs(AnyView tokens_value, AnyView path, AnyView accepted, AnyView first_paths,
                   AnyView cu_rows, AnyView accepted_tokens, AnyView counts, AnyView best_paths,
                   AnyView last_tokens, AnyView last_rows, AnyView next_tokens, AnyView next_lens) {
  const Argument tokens("tokens", tokens_value);
  const auto ints = own<int32_t>;
  launch(EagleOutputs{int(tokens.size(1)), int(Argument("an output", accepted_tokens).size(1)),
                      ints(tokens_value), ints(path), ints(accepted), ints(first_paths),
                      own<int64_t>(cu_rows), ints(accepted_tokens), ints(counts), ints(best_paths),
                      ints(last_tokens), ints(last_rows), ints(next_tokens), ints(next_lens)},
         tokens.size(0), tokens);
}

void vllm_inputs(AnyView logits_value, AnyView row_tokens_value, AnyView cu_rows_value,
                 AnyView positions_value, AnyView slots_value, AnyView temperature_value,
                 AnyView seed_value, AnyView mapping_value, int64_t cache_rows, AnyView tokens,
                 AnyView seeds, AnyView offsets, AnyView draft_rows, AnyView temperatures,
                 AnyView draft_temperatures) {
  const Argument logits("target_logits", logits_value),
      row_tokens("draft_sampled", row_tokens_value, logits),
      cu_rows("cu_num_logits", cu_rows_value, logits), positions("pos", positions_value, logits),
      slots("idx_mapping", slots_value, logits),
      temperature("temperature", temperature_value, logits), seed("seed", seed_value, logits),
      mapping("draft_logits_cache.row_mapping", mapping_value, logits), drafts("an output", tokens);
  const int64_t requests = drafts.size(0), rows = logits.size(0);
  row_tokens.expect_shape({rows}), positions.expect_shape({rows}), slots.expect_shape({requests});
  if (temperature.rank() != 1) temperature.bad_shape("[slots]");
  const int64_t slot_count = temperature.size(0);
  seed.expect_shape({slot_count});
  if (mapping.is_given()) mapping.expect_shape({slot_count});
  launch(VllmInputs{int(drafts.size(1)), rows, slot_count, cache_rows, row_tokens.ids(),
                    positions.ids(), cu_rows.ids(), slots.ids(),
                    mapping.is_given() ? mapping.ids() : Ids{},
                    temperature.one_each(temperature.reals(), slot_count),
                    seed.one_each(seed.integers(), slot_count), own<int64_t>(tokens),
                    own<int64_t>(seeds), own<int64_t>(offsets), own<int64_t>(draft_rows),
                    own<float>(temperatures), own<float>(draft_temperatures)},
         requests, logits, true);
}

void vllm_outputs(AnyView tokens_value, AnyView accepted, AnyView sampled, AnyView counts) {
  const Argument tokens("tokens", tokens_value);
  launch(VllmOutputs{int(tokens.size(1)), own<int32_t>(tokens_value), own<int32_t>(accepted),
                     own<int64_t>(sampled), own<int32_t>(counts)},
         tokens.size(0), tokens, true);
}

}  // namespace
}  // namespace specdec

TVM_FFI_DLL_EXPORT_TYPED_FUNC(ancestry, specdec::ancestry)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(compaction, specdec::compaction)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(extract, specdec::extract)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(eagle_inputs, specdec::eagle_inputs)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(eagle_outputs, specdec::eagle_outputs)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(vllm_inputs, specdec::vllm_inputs)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(vllm_outputs, specdec::vllm_outputs)
