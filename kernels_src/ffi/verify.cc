#include "ffi/launch.h"

namespace specdec {
namespace {

// The values of a call, taken in the order in which specdec_jit passes them.
class Call {
 public:
  Call(tvm::ffi::PackedArgs values, const char* main_name)
      : values_(values), main(main_name, take()) {}

  Argument next(const char* name) { return Argument(name, take(), main); }
  bool next_flag() { return take().cast<bool>(); }

 private:
  AnyView take() {
    TVM_FFI_ICHECK_LT(taken_, values_.size());
    return values_[taken_++];
  }

  tvm::ffi::PackedArgs values_;
  int taken_ = 0;

 public:
  const Argument main;  // the target's logits
};

void read_sampling(Call& call, VerifyArgs& args) {
  const Argument temperature = call.next("temperature"), seed = call.next("seed"),
                 offset = call.next("offset");
  args.settings[kTemperature] = temperature.per_request(temperature.temperatures(), args.requests);
  args.settings[kDraftTemperature] = args.settings[kTemperature];
  args.settings[kSeed] = seed.per_request(seed.integers(), args.requests);
  args.seed_is_shared = !seed.is_tensor() || seed.rank() == 0;
  args.settings[kOffset] = offset.per_request(offset.integers(), args.requests);
}

void read_target(Call& call, VerifyArgs& args) {
  const Argument& target = call.main;
  const Argument cu_rows = call.next("cu_rows");
  const Row first = target.row();
  if (!cu_rows.is_given()) {
    target.expect_shape({args.requests, args.nodes, first.size});
    args.target = {first, target.stride(0), target.stride(1)};
    return;
  }
  if (target.rank() != 2) target.bad_shape("[rows, V] when cu_rows is given");
  cu_rows.expect_shape({args.requests + 1});
  args.target = {first, 0, target.stride(0)};
  args.cu_rows = cu_rows.ids();
  args.packed_rows = target.size(0);
}

// `rows` is how many rows of q each request has.
void read_draft(Call& call, VerifyArgs& args, int rows) {
  const Argument logits = call.next("draft_logits"), probs = call.next("draft_probs"),
                 temperature = call.next("draft_temperature");
  if (logits.is_given() && probs.is_given()) probs.bad_value("and draft_logits exclude each other");
  if (temperature.is_given()) {
    if (!logits.is_given()) temperature.bad_value("applies only to draft_logits");
    args.settings[kDraftTemperature] =
        temperature.per_request(temperature.temperatures(), args.requests);
  }
  const Argument& draft = probs.is_given() ? probs : logits;
  if (!draft.is_given()) return;
  Row first = draft.row();
  first.holds_probabilities = probs.is_given();
  draft.expect_shape({args.requests, rows, args.target.first.size});
  args.draft = {first, draft.stride(0), draft.stride(1)};
}

void launch(Call& call, const VerifyArgs& args) {
  if (args.requests > kMaxRequests) call.main.bad_value(too_many_rows());
  const bool pdl = call.next_flag();
  if (args.requests > 0) run(args, launch_beside(call.main, pdl));
}

void sample(tvm::ffi::PackedArgs values) {
  Call call(values, "logits");
  const Argument& logits = call.main;
  if (logits.rank() != 2) logits.bad_shape("[B, V]");
  VerifyArgs args{};
  args.requests = logits.size(0);
  args.nodes = 1;
  args.target = {logits.row(), logits.stride(0), 0};
  read_sampling(call, args);
  args.out_tokens = call.next("out").output({args.requests});
  launch(call, args);
}

void verify_chain(tvm::ffi::PackedArgs values) {
  Call call(values, "target_logits");
  const Argument tokens = call.next("draft_tokens");
  if (tokens.rank() != 2 || tokens.size(1) >= kMaxNodes) {
    tokens.bad_shape("[B, K] with K at most " + std::to_string(kMaxNodes - 1));
  }
  VerifyArgs args{};
  args.requests = tokens.size(0);
  args.nodes = int(tokens.size(1)) + 1;
  args.tokens = tokens.ids();
  read_target(call, args);
  read_sampling(call, args);
  read_draft(call, args, args.nodes - 1);
  args.out_tokens = call.next("out.tokens").output({args.requests, args.nodes});
  args.out_accepted = call.next("out.num_accepted").output({args.requests});
  args.out_status = call.next("out.status").output({args.requests});
  launch(call, args);
}

}  // namespace
}  // namespace specdec

// Exports a function that takes its arguments as one list.
#define SPECDEC_EXPORT(name)                                                         \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void*, const TVMFFIAny* values, \
                                                     int32_t count, TVMFFIAny*) {    \
    TVM_FFI_SAFE_CALL_BEGIN();                                                       \
    specdec::name({reinterpret_cast<const tvm::ffi::AnyView*>(values), count});      \
    TVM_FFI_SAFE_CALL_END();                                                         \
  }

SPECDEC_EXPORT(sample)
SPECDEC_EXPORT(verify_chain)
