#include "ffi/task_call.h"
#include "ops/tree_utils/args.h"

namespace specdec {
namespace {

void ancestry(PackedArgs values) {
  TaskCall call(values, "parents");
  const int nodes = int(call.main.size(-1));
  const int64_t requests = call.next_as<int64_t>();
  call.apply(Ancestry{nodes, call.main.ids_for_each(requests, nodes), call.start(requests),
                      call.own<int64_t>(), call.own<bool>(), call.own<uint32_t>()},
             requests * nodes);
}

void compaction(PackedArgs values) {
  TaskCall call(values, "nodes");
  const Argument &path = call.main, cu_rows = call.next("cu_rows");
  const int64_t requests = path.size(0);
  if (cu_rows.is_given()) cu_rows.expect_shape({requests + 1});
  call.apply(Compaction{int(path.size(1)), path.ids(), cu_rows.is_given() ? cu_rows.ids() : Ids{},
                        call.start(requests), call.own<int64_t>(), call.own<int64_t>(),
                        call.own<int64_t>()},
             requests);
}

void extract(PackedArgs values) {
  TaskCall call(values, "new_draft_tokens");
  const Argument &source = call.main, rows = call.next("tokens_gather_idx"),
                 counts = call.next("top_k_list"),
                 starts = call.next("draft_tokens_indices_cumsum");
  const int64_t requests = source.size(0), layer = call.next("cur_draft_idx").integer();
  const Argument buffer = call.next_written("draft_tokens_buffer");
  if (buffer.rank() != 2 || buffer.size(0) < requests)
    buffer.bad_shape("[at least " + std::to_string(requests) + ", columns]");
  if (rows.rank() != 1 || rows.size(0) > kMaxNodes)
    rows.bad_shape("[E] with E at most " + std::to_string(kMaxNodes));
  counts.expect_shape({rows.size(0)});
  if (starts.rank() != 1 || layer < 0 || layer >= starts.size(0) - 1) {
    starts.bad_shape("[layers + 1] with a layer for cur_draft_idx " + std::to_string(layer));
  }
  call.apply(Extraction{int(layer), int(rows.size(0)), int(source.size(1)), int(source.size(2)),
                        int(buffer.size(1)), source.ids(), source.stride(1), rows.ids(),
                        counts.ids(), starts.ids(), buffer.ids(), call.own()},
             requests);
}

}  // namespace
}  // namespace specdec

SPECDEC_EXPORT(ancestry)
SPECDEC_EXPORT(compaction)
SPECDEC_EXPORT(extract)
