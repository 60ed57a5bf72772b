#include "ffi/call.h"

namespace specdec {
namespace {

void verify_tree(PackedArgs values) {
  Call call(values, "target_logits");
  VerifyArgs& args = call.args;
  const Argument tokens = call.next("tokens"), parents = call.next("parents");
  if (tokens.rank() != 2 || tokens.size(1) < 1 || tokens.size(1) > kMaxNodes) {
    tokens.bad_shape("[B, N] with N from 1 to " + std::to_string(kMaxNodes));
  }
  args.requests = tokens.size(0);
  args.nodes = int(tokens.size(1));
  args.tokens = tokens.ids();
  args.tokens.data += args.tokens.step;  // past the root
  args.parents = parents.ids_for_each(args.requests, args.nodes);
  if (const Argument ranks = call.next("ranks"); ranks.is_given())
    args.ranks = ranks.ids_for_each(args.requests, args.nodes);
  args.drafting = Drafting(call.next_as<int>());
  call.read_verification(args.nodes);
  args.out_nodes = call.next("out.nodes").output<int32_t>({args.requests, args.nodes});
  call.launch();
}

}  // namespace
}  // namespace specdec

SPECDEC_EXPORT(verify_tree)
