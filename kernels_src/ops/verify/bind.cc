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

void verify_chain(PackedArgs values) {
  Call call(values, "target_logits");
  call.read_chain();
  call.verify();
}

// The same, but `slots` indexes only the draft rows.
void verify_chain_by_draft_slot(PackedArgs values) {
  Call call(values, "target_logits");
  call.settings_by_slot = 0;
  call.read_chain();
  call.verify();
}

void verify_tree(PackedArgs values) {
  Call call(values, "target_logits");
  call.read_tree();
  call.verify();
}

// A chain or a tree, under the settings of SGLang's plugin.
void verify_in_sglang(PackedArgs values) {
  Call call(values, "target_logits");
  VerifyArgs& args = call.args;
  call.next_as<bool>() ? call.read_tree() : call.read_chain();
  args.settings_are_sglangs = true;
  args.takes_general_kernel = args.has_edits && (args.parents.data || args.draft.first.data);
  call.verify();
}

// One rank's share of a batch, which starts at a given request. With None in place of that, the
// arguments are checked and nothing is launched.
void verify_share(PackedArgs values) {
  Call call(values, "target_logits");
  const Argument first = call.next("the first request");
  call.next_as<bool>() ? call.read_tree() : call.read_chain();
  if (!first.is_given()) return void(call.checked_launch());
  call.args.first_request = uint32_t(first.integer());
  call.verify();
}

}  // namespace
}  // namespace specdec

SPECDEC_EXPORT(sample)
SPECDEC_EXPORT(sample_indexed)
SPECDEC_EXPORT(verify_chain)
SPECDEC_EXPORT(verify_chain_by_draft_slot)
SPECDEC_EXPORT(verify_tree)
SPECDEC_EXPORT(verify_in_sglang)
SPECDEC_EXPORT(verify_share)
