#include "abi/engines.h"
#include "engines/adapters/args.h"

namespace specdec {
namespace {

void eagle_inputs(const fields::eagle_inputs& f) {
  const Argument& paths = f.paths;
  const int64_t requests = f.draft_tokens.size(0), nodes = f.draft_tokens.size(1) + 1;
  f.draft_lens.expect_shape({requests});
  if (paths.rank() != 3 || paths.size(0) != requests || lesser(paths.size(1), paths.size(2)) < 1 ||
      greater(paths.size(1), paths.size(2)) > kMaxNodes) {
    paths.bad_shape("[" + std::to_string(requests) + ", N, P] with N and P from 1 to " +
                    std::to_string(kMaxNodes));
  }
  f.in.apply(EagleInputs{int(requests), int(nodes), int(paths.size(1)), int(paths.size(2)),
                         f.draft_tokens.ids(), f.draft_lens.ids(), paths.ids(), paths.stride(1),
                         f.tokens.pointer(), f.parents.pointer(), f.first_paths.pointer(),
                         f.cu_rows.pointer<int64_t>()},
             requests * nodes);
}

void eagle_outputs(const fields::eagle_outputs& f) {
  f.in.apply(EagleOutputs{int(f.tokens.size(1)), f.path_length.as<int>(), f.tokens.pointer(),
                          f.nodes.pointer(), f.num_accepted.pointer(), f.first_paths.pointer(),
                          f.cu_rows.pointer<int64_t>(), f.accepted_tokens.pointer(),
                          f.num_accepted_tokens.pointer(), f.accepted_paths.pointer(),
                          f.last_accepted_tokens.pointer(),
                          f.exclusive_sum_last_accepted_indices.pointer(),
                          f.next_draft_tokens.pointer(), f.next_draft_lens.pointer()},
             f.tokens.size(0));
}

void vllm_inputs(const fields::vllm_inputs& f) {
  const int64_t requests = f.cu_num_logits.size(0) - 1, rows = f.target_logits.size(0);
  f.draft_sampled.expect_shape({rows}), f.pos.expect_shape({rows}),
      f.idx_mapping.expect_shape({requests});
  if (f.temperature.rank() != 1) f.temperature.bad_shape("[slots]");
  const int64_t slot_count = f.temperature.size(0);
  f.draft_temperature.expect_shape({slot_count}), f.seed.expect_shape({slot_count});
  if (f.row_mapping.is_given()) f.row_mapping.expect_shape({slot_count});
  f.in.apply(
      VllmInputs{f.drafts.as<int>(), rows, slot_count, f.cache_rows.as<int64_t>(),
                 f.draft_sampled.ids(), f.pos.ids(), f.cu_num_logits.ids(), f.idx_mapping.ids(),
                 f.row_mapping.ids_or_null(),
                 f.temperature.one_each(f.temperature.reals(), slot_count),
                 f.draft_temperature.one_each(f.draft_temperature.reals(), slot_count),
                 f.seed.one_each(f.seed.integers(), slot_count), f.out_tokens.pointer<int64_t>(),
                 f.out_seeds.pointer<int64_t>(), f.out_offsets.pointer<int64_t>(),
                 f.out_draft_rows.pointer<int64_t>(), f.out_temperatures.pointer<float>(),
                 f.out_draft_temperatures.pointer<float>()},
      requests);
}

void vllm_outputs(const fields::vllm_outputs& f) {
  f.in.apply(VllmOutputs{int(f.tokens.size(1)), f.tokens.pointer(), f.num_accepted.pointer(),
                         f.sampled.pointer<int64_t>(), f.num_sampled.pointer()},
             f.tokens.size(0));
}

}  // namespace
}  // namespace specdec

SPECDEC_EXPORT(eagle_inputs)
SPECDEC_EXPORT(eagle_outputs)
SPECDEC_EXPORT(vllm_inputs)
SPECDEC_EXPORT(vllm_outputs)
