#include "ops/shards/args.h"
#include "ops/verify/call.h"

namespace specdec {

void run(const GreedyWalk& task, const Launch& launch) { run(task, task.requests, launch); }

namespace {

static_assert(sizeof(ShardBest) == kShardBestBytes);

void pack_bests(const fields::pack_bests& f) {
  const Argument &logits = f.logits, &maxima = f.maxima;
  f.in.apply(PackBests{{logits.row(), logits.stride(0), logits.stride(1)},
                       int(logits.size(1)),
                       {maxima.data(), maxima.width(), int(maxima.size(0)), maxima.float_dtype()},
                       f.places.ids(),
                       f.bests.pointer<ShardBest>()},
             maxima.size(0));
}

void verify_greedy(const fields::verify_greedy& f) {
  Call call(f.in);
  call.read_verification(f.verification);
  GreedyWalk task{call.args,
                  {int(f.bests.size(0)), f.shard_width.as<int64_t>(), f.bests.stride(0)},
                  f.scratch.pointer<Node>()};
  task.target.first.data = f.bests.data(), task.target.row_stride = sizeof(ShardBest);
  task.target.request_stride = task.cu_rows.data ? 0 : task.nodes * sizeof(ShardBest);
  call.launch_with(task);
}

void ragged_shares(const fields::ragged_shares& f) {
  RaggedShares task{};
  task.cu_rows = f.cu_rows.ids(), task.requests = f.cu_rows.size(0) - 1;
  task.packed_rows = f.packed_rows.as<int64_t>(), task.nodes = f.nodes.as<int>();
  task.share = f.share.as<int64_t>();
  task.sources = f.sources.pointer<int64_t>(), task.starts = f.starts.pointer<int64_t>();
  if (task.requests * task.nodes > kMaxRequests) f.cu_rows.bad_value(too_many_rows());
  f.in.apply(task, f.ranks.as<int>());
}

}  // namespace
}  // namespace specdec

SPECDEC_EXPORT(pack_bests)
SPECDEC_EXPORT(verify_greedy)
SPECDEC_EXPORT(ragged_shares)
