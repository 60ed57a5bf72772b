#include "ops/verify/call.h"

namespace specdec {
namespace {

// specdec_jit has checked the shape of the logits, from which it made the output.
void draw_children(PackedArgs values) {
  Call call(values, "draft_logits");
  VerifyArgs& args = call.args;
  const Argument& logits = call.logits;
  const Argument nodes = call.next("nodes");
  args.requests = logits.size(0);
  args.nodes = int(logits.size(1));
  args.tokens = nodes.ids_for_each(args.requests, args.nodes);
  args.children = call.next_as<int>();
  args.drafting = Drafting(call.next_as<int>());
  call.set_target(logits.row());
  call.read_sampling();
  args.out_tokens = call.next_output<int32_t>("out", {args.requests * args.nodes, args.children});
  if (args.nodes > 0) call.verify();
}

}  // namespace
}  // namespace specdec

SPECDEC_EXPORT(draw_children)
