#include "ffi/call.h"

namespace specdec {
namespace {

void sample(PackedArgs values) {
  Call call(values, "logits");
  if (call.logits.rank() != 2) call.logits.bad_shape("[B, V]");
  call.args.requests = call.logits.size(0);
  call.args.nodes = 1;
  call.set_target(call.logits.row());
  call.read_sampling();
  call.args.out_tokens = call.next("out").output<int32_t>({call.args.requests});
  call.launch();
}

void verify_chain(PackedArgs values) {
  Call call(values, "target_logits");
  const Argument tokens = call.next("draft_tokens");
  if (tokens.rank() != 2 || tokens.size(1) >= kMaxNodes) {
    tokens.bad_shape("[B, K] with K at most " + std::to_string(kMaxNodes - 1));
  }
  call.args.requests = tokens.size(0);
  call.args.nodes = int(tokens.size(1)) + 1;
  call.args.tokens = tokens.ids();
  call.args.drafting = Drafting::kWithReplacement;
  call.read_verification(call.args.nodes - 1);
  call.launch();
}

}  // namespace
}  // namespace specdec

SPECDEC_EXPORT(sample)
SPECDEC_EXPORT(verify_chain)
