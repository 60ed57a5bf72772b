#include "abi/ops.h"
#include "ops/tree_utils/args.h"

namespace specdec {
namespace {

Setting start_of_each(const Argument& start, int64_t requests) {
  return start.one_each(start.integers(), requests);
}

void ancestry(const fields::ancestry& f) {
  const int nodes = int(f.parents.size(-1));
  const int64_t requests = f.requests.as<int64_t>();
  f.in.apply(Ancestry{nodes, f.parents.ids_for_each(requests, nodes),
                      start_of_each(f.start, requests), f.positions.pointer<int64_t>(),
                      f.mask.pointer<bool>(), f.packed_mask.pointer<uint32_t>()},
             requests * nodes);
}

void compaction(const fields::compaction& f) {
  const int64_t requests = f.nodes.size(0);
  if (f.cu_rows.is_given()) f.cu_rows.expect_shape({requests + 1});
  f.in.apply(Compaction{int(f.nodes.size(1)), f.nodes.ids(), f.cu_rows.ids_or_null(),
                        start_of_each(f.start, requests), f.source.pointer<int64_t>(),
                        f.destination.pointer<int64_t>(), f.last_row.pointer<int64_t>()},
             requests);
}

void extract(const fields::extract& f) {
  const Argument &source = f.new_draft_tokens, &rows = f.tokens_gather_idx, &counts = f.top_k_list,
                 &starts = f.draft_tokens_indices_cumsum, &buffer = f.draft_tokens_buffer;
  const int64_t requests = source.size(0), layer = f.cur_draft_idx.integer();
  if (buffer.rank() != 2 || buffer.size(0) < requests)
    buffer.bad_shape("[at least " + std::to_string(requests) + ", columns]");
  if (rows.rank() != 1 || rows.size(0) > kMaxNodes)
    rows.bad_shape("[E] with E at most " + std::to_string(kMaxNodes));
  counts.expect_shape({rows.size(0)});
  if (starts.rank() != 1 || layer < 0 || layer >= starts.size(0) - 1) {
    starts.bad_shape("[layers + 1] with a layer for cur_draft_idx " + std::to_string(layer));
  }
  f.in.apply(Extraction{int(layer), int(rows.size(0)), int(source.size(1)), int(source.size(2)),
                        int(buffer.size(1)), source.ids(), source.stride(1), rows.ids(),
                        counts.ids(), starts.ids(), buffer.ids(), f.status.pointer()},
             requests);
}

}  // namespace
}  // namespace specdec

SPECDEC_EXPORT(ancestry)
SPECDEC_EXPORT(compaction)
SPECDEC_EXPORT(extract)
