#include "ops/verify/call.h"

namespace specdec {
namespace {

void read_rows_to_sample(Call& call) {
  if (call.logits.rank() != 2) call.logits.bad_shape("[B, V]");
  call.args.requests = call.logits.size(0);
  call.args.nodes = 1;
  call.set_target(call.logits.row());
}

void launch_sampling(Call& call) {
  call.args.out_tokens = call.next_output<int32_t>("out", {call.args.requests});
  call.verify();
}

void sample(PackedArgs values) {
  Call call(values, "logits");
  read_rows_to_sample(call);
  call.read_sampling();
  launch_sampling(call);
}

// FlashInfer's sampling. `indices` gives each draw its row and that row's filters, but not its
// seed.
void sample_indexed(PackedArgs values) {
  Call call(values, "logits");
  VerifyArgs& args = call.args;
  const Argument indices = call.next("indices");
  read_rows_to_sample(call);
  if (indices.is_given()) {
    if (indices.rank() != 1) indices.bad_shape("[draws]");
    args.requests = indices.size(0);
    call.set_target_by_slot();
  }
  call.settings_by_slot = ~(1u << kSeed | 1u << kOffset);
  call.read_sampling(indices);
  args.seed_is_shared = call.next_as<bool>();
  launch_sampling(call);
}

void read_chain_and_launch(Call& call) {
  read_chain_tokens(call.next("draft_tokens"), call.args);
  call.args.drafting = Drafting::kWithReplacement;
  call.read_verification(call.args.nodes - 1);
  call.verify();
}

void verify_chain(PackedArgs values) {
  Call call(values, "target_logits");
  read_chain_and_launch(call);
}

// The same, but `slots` indexes only the draft rows.
void verify_chain_by_draft_slot(PackedArgs values) {
  Call call(values, "target_logits");
  call.settings_by_slot = 0;
  read_chain_and_launch(call);
}

void verify_tree(PackedArgs values) {
  Call call(values, "target_logits");
  VerifyArgs& args = call.args;
  const Argument tokens = call.next("tokens"), parents = call.next("parents");
  read_tokens_with_root(tokens, args);
  args.parents = parents.ids_for_each(args.requests, args.nodes);
  if (const Argument ranks = call.next("ranks"); ranks.is_given())
    args.ranks = ranks.ids_for_each(args.requests, args.nodes);
  args.drafting = Drafting(call.next_as<int>());
  call.read_verification(args.nodes);
  call.verify();
}

}  // namespace
}  // namespace specdec

SPECDEC_EXPORT(sample)
SPECDEC_EXPORT(sample_indexed)
SPECDEC_EXPORT(verify_chain)
SPECDEC_EXPORT(verify_chain_by_draft_slot)
SPECDEC_EXPORT(verify_tree)
