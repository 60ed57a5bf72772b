#include "engines/adapters/args.h"
#include "ffi/task_call.h"

namespace specdec {
namespace {

void eagle_inputs(PackedArgs values) {
  TaskCall call(values, "logits");
  const Argument drafts = call.next("draft_tokens"), lens = call.next("draft_lens"),
                 paths = call.next("paths");
  const int64_t requests = drafts.size(0), nodes = drafts.size(1) + 1;
  lens.expect_shape({requests});
  if (paths.rank() != 3 || paths.size(0) != requests || lesser(paths.size(1), paths.size(2)) < 1 ||
      greater(paths.size(1), paths.size(2)) > kMaxNodes) {
    paths.bad_shape("[" + std::to_string(requests) + ", N, P] with N and P from 1 to " +
                    std::to_string(kMaxNodes));
  }
  call.apply(EagleInputs{int(requests), int(nodes), int(paths.size(1)), int(paths.size(2)),
                         drafts.ids(), lens.ids(), paths.ids(), paths.stride(1), call.own(),
                         call.own(), call.own(), call.own<int64_t>()},
             requests * nodes);
}

void eagle_outputs(PackedArgs values) {
  TaskCall call(values, "tokens");
  const Argument& tokens = call.main;
  call.apply(EagleOutputs{int(tokens.size(1)), call.next_as<int>(),
                          reinterpret_cast<const int32_t*>(tokens.data()), call.own(), call.own(),
                          call.own(), call.own<int64_t>(), call.own(), call.own(), call.own(),
                          call.own(), call.own(), call.own(), call.own()},
             tokens.size(0));
}

void vllm_inputs(PackedArgs values) {
  TaskCall call(values, "target_logits");
  const Argument row_tokens = call.next("draft_sampled"), cu_rows = call.next("cu_num_logits"),
                 positions = call.next("pos"), slots = call.next("idx_mapping"),
                 temperature = call.next("temperature"),
                 draft_temperature = call.next("draft_temperature"), seed = call.next("seed"),
                 mapping = call.next("draft_logits_cache.row_mapping");
  const int64_t requests = cu_rows.size(0) - 1, rows = call.main.size(0);
  row_tokens.expect_shape({rows}), positions.expect_shape({rows}), slots.expect_shape({requests});
  if (temperature.rank() != 1) temperature.bad_shape("[slots]");
  const int64_t slot_count = temperature.size(0);
  draft_temperature.expect_shape({slot_count}), seed.expect_shape({slot_count});
  if (mapping.is_given()) mapping.expect_shape({slot_count});
  call.apply(VllmInputs{call.next_as<int>(), rows, slot_count, call.next_as<int64_t>(),
                        row_tokens.ids(), positions.ids(), cu_rows.ids(), slots.ids(),
                        mapping.is_given() ? mapping.ids() : Ids{},
                        temperature.one_each(temperature.reals(), slot_count),
                        draft_temperature.one_each(draft_temperature.reals(), slot_count),
                        seed.one_each(seed.integers(), slot_count), call.own<int64_t>(),
                        call.own<int64_t>(), call.own<int64_t>(), call.own<int64_t>(),
                        call.own<float>(), call.own<float>()},
             requests);
}

void vllm_outputs(PackedArgs values) {
  TaskCall call(values, "tokens");
  const Argument& tokens = call.main;
  call.apply(VllmOutputs{int(tokens.size(1)), reinterpret_cast<const int32_t*>(tokens.data()),
                         call.own(), call.own<int64_t>(), call.own()},
             tokens.size(0));
}

}  // namespace
}  // namespace specdec

SPECDEC_EXPORT(eagle_inputs)
SPECDEC_EXPORT(eagle_outputs)
SPECDEC_EXPORT(vllm_inputs)
SPECDEC_EXPORT(vllm_outputs)
