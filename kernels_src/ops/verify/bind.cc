#include "ops/verify/call.h"

namespace specdec {
namespace {

void read_rows_to_sample(Call& call) {
  if (call.logits.rank() != 2) call.logits.bad_shape("[B, V]");
  call.args.requests = call.logits.size(0);
  call.args.nodes = 1;
  call.set_target(call.logits.row());
}

void launch_sampling(Call& call, const Argument& out) {
  call.args.out_tokens = out.output<int32_t>({call.args.requests});
  call.verify();
}

void sample(const fields::sample& f) {
  Call call(f.in);
  read_rows_to_sample(call);
  call.read_sampling(f.sampling);
  call.expect_whole_history(f.sampling);
  launch_sampling(call, f.out);
}

void sample_indexed(const fields::sample_indexed& f) {
  Call call(f.in);
  read_rows_to_sample(call);
  if (f.indices.is_given()) {
    if (f.indices.rank() != 1) f.indices.bad_shape("[draws]");
    call.args.requests = f.indices.size(0);
    call.set_target_by_slot();
  }
  call.settings_by_slot = ~(1u << kSeed | 1u << kOffset);
  call.read_slots(f.indices);
  call.read_settings(f.settings);
  call.args.seed_is_shared = f.seed_is_shared.as<bool>();
  launch_sampling(call, f.out);
}

void verify(const fields::verify& f) {
  Call call(f.in);
  VerifyArgs& args = call.args;
  if (f.slots_index_only_q.as<bool>()) call.settings_by_slot = 0;
  call.read_verification(f.verification);
  args.first_request = f.first_request.as<uint32_t>();
  args.settings_are_sglangs = f.settings_are_sglangs.as<bool>();
  args.takes_general_kernel =
      args.settings_are_sglangs && args.has_edits && (args.parents.data || args.draft.first.data);
  f.only_checks.as<bool>() ? void(call.checked_launch()) : call.verify();
}

}  // namespace
}  // namespace specdec

SPECDEC_EXPORT(sample)
SPECDEC_EXPORT(sample_indexed)
SPECDEC_EXPORT(verify)
