#include "ffi/call.h"

namespace specdec {
namespace {

void draw_children(PackedArgs values) {
  Call call(values, "draft_logits");
  VerifyArgs& args = call.args;
  const Argument& logits = call.logits;
  const Argument nodes = call.next("nodes");
  if (logits.rank() != 3 || logits.size(1) > kMaxNodes) {
    logits.bad_shape("[B, M, V] with M at most " + std::to_string(kMaxNodes));
  }
  args.requests = logits.size(0);
  args.nodes = int(logits.size(1));
  if (args.requests * args.nodes > kMaxRequests) logits.bad_value(too_many_rows());
  args.tokens = nodes.ids_for_each(args.requests, args.nodes);
  args.children = call.next_as<int>();
  args.drafting = Drafting(call.next_as<int>());
  call.set_target(logits.row());
  call.read_sampling();
  args.out_tokens = call.next("out").output<int32_t>({args.requests * args.nodes, args.children});
  if (args.nodes > 0) call.launch();
}

}  // namespace
}  // namespace specdec

SPECDEC_EXPORT(draw_children)
