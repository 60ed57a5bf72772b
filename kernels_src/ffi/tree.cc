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
  if (!parents.has_shape({args.nodes}) && !parents.has_shape({args.requests, args.nodes})) {
    parents.bad_shape("[" + std::to_string(args.nodes) + "] or " +
                      shape_text(tokens.tensor().shape()));
  }
  args.parents = parents.ids();
  if (parents.rank() == 1) args.parents.stride = 0;
  args.drafting = Drafting(call.next_as<int>());
  call.read_verification(args.nodes);
  args.out_nodes = call.next("out.nodes").output<int32_t>({args.requests, args.nodes});
  call.launch();
}

}  // namespace
}  // namespace specdec

SPECDEC_EXPORT(verify_tree)
