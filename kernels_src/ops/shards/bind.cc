#include "ffi/task_call.h"
#include "ops/shards/args.h"
#include "ops/verify/call.h"

namespace specdec {

void run(const GreedyWalk& task, const Launch& launch) { run(task, task.requests, launch); }

namespace {

// specdec_jit has made the three other tensors for these logits, which are [B, N, V].
void pack_bests(PackedArgs values) {
  TaskCall call(values, "target_logits");
  const Argument &logits = call.main, maxima = call.next("the maxima"),
                 places = call.next("their places");
  call.apply(PackBests{{logits.row(), logits.stride(0), logits.stride(1)},
                       int(logits.size(1)),
                       {maxima.data(), maxima.width(), int(maxima.size(0)), maxima.float_dtype()},
                       places.ids(),
                       call.own<ShardBest>()},
             maxima.size(0));
}

// The logits give only the shape and the dtype. specdec_jit makes the two buffers itself.
void verify_greedy(PackedArgs values) {
  Call call(values, "target_logits");
  const Argument bests = call.next("the best tokens"), scratch = call.next("the scratch memory");
  const int64_t width = call.next_as<int64_t>();
  call.next_as<bool>() ? call.read_tree() : call.read_chain();
  GreedyWalk task{call.args,
                  {int(bests.size(0)), width, bests.stride(0)},
                  reinterpret_cast<Node*>(scratch.data())};
  static_assert(sizeof(Node) == 56 && sizeof(ShardBest) == 16, "as in specdec_jit/_sharded");
  task.target.first.data = bests.data(), task.target.row_stride = sizeof(ShardBest);
  task.target.request_stride = task.cu_rows.data ? 0 : task.nodes * sizeof(ShardBest);
  call.launch_with(task);
}

void ragged_shares(PackedArgs values) {
  TaskCall call(values, "cu_rows");
  RaggedShares task{};
  task.cu_rows = call.main.ids(), task.requests = call.main.size(0) - 1;
  task.packed_rows = call.next_as<int64_t>(), task.nodes = call.next_as<int>();
  task.share = call.next_as<int64_t>();
  const int ranks = call.next_as<int>();
  task.sources = call.own<int64_t>(), task.starts = call.own<int64_t>();
  if (task.requests * task.nodes > kMaxRequests) call.main.bad_value(too_many_rows());
  call.apply(task, ranks);
}

}  // namespace
}  // namespace specdec

SPECDEC_EXPORT(pack_bests)
SPECDEC_EXPORT(verify_greedy)
SPECDEC_EXPORT(ragged_shares)
