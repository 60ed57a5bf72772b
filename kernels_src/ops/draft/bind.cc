#include "ops/verify/call.h"

namespace specdec {
namespace {

// specdec_jit has checked the shape of the logits, from which it made the output.
void draw_children(const fields::draw_children& f) {
  Call call(f.in);
  VerifyArgs& args = call.args;
  args.requests = f.draft_logits.size(0);
  args.nodes = int(f.draft_logits.size(1));
  args.tokens = f.nodes.ids_for_each(args.requests, args.nodes);
  args.children = f.count.as<int>();
  args.drafting = f.drafting.as<Drafting>();
  call.set_target(f.draft_logits.row());
  call.read_slots(f.slots);
  call.read_settings(f.settings);
  args.out_tokens = f.out.output<int32_t>({args.requests * args.nodes, args.children});
  if (args.nodes > 0) call.verify();
}

}  // namespace
}  // namespace specdec

SPECDEC_EXPORT(draw_children)
