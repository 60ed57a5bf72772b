// Errors use the argument names of the peers whose calls these serve.
#include "ffi/arguments.h"
#include "ops/from_probs/args.h"

namespace specdec {
namespace {

// Reads a call's values in order. The first is the tensor of drafts.
class FromProbsCall : public Arguments {
 public:
  using Arguments::Arguments;

  // What SGLang's and TokenSpeed's calls begin with. For a chain there are no links.
  void read_candidates() {
    read_tokens_with_root(main, args);
    if (args.requests * args.nodes > INT32_MAX) main.bad_value("has more nodes than int32 numbers");
    if (next_as<bool>()) {
      ids_by_node(next("retrive_index"));
      args.first_child = ids_by_node(next("retrive_next_token"));
      args.next_sibling = ids_by_node(next("retrive_next_sibling"));
    }
  }

  // The tensors that those calls write.
  void read_node_outputs() {
    const Argument predicts = next_written("predicts"), rows = next_written("accept_index");
    const int64_t cells = args.requests * args.nodes;
    if (predicts.rank() == 2) {
      args.out_next =
          predicts.output<int32_t>({greater(predicts.size(0), args.requests), args.nodes});
    } else if (predicts.rank() == 1 && predicts.size(0) >= cells) {
      args.out_next = predicts.output<int32_t>({predicts.size(0)});
      args.out_next.stride *= args.nodes;
    } else {
      predicts.bad_shape("[B, N] or [at least " + std::to_string(cells) + "]");
    }
    if (rows.rank() != 2 || rows.size(1) < 1) rows.bad_shape("[B, S] with S at least 1");
    args.out_rows = rows.output<int32_t>({args.requests, rows.size(1)});
    args.max_depth = int(lesser<int64_t>(rows.size(1), args.nodes)) - 1;
    args.out_accepted.cells = next_output<int32_t>("accept_token_num", {args.requests});
  }

  Ids ids_by_node(const Argument& ids) const {
    ids.expect_shape({args.requests, args.nodes});
    return ids.ids();
  }

  // The first of these sets the size of the vocabulary.
  Rows probabilities(const Argument& probs, int rows) {
    if (!probs.has_dtype(kDLFloat, 32)) probs.bad_type("float32");
    const Row first = probs.row();
    if (!args.token_limit) args.token_limit = first.size;
    probs.expect_shape({args.requests, rows, args.token_limit});
    if (first.size > 1 && first.step != first.width() && probs.shape().Product() > 0) {
      probs.bad_value("must be contiguous in its last dimension");
    }
    return {first, probs.stride(0), probs.stride(1)};
  }

  void verify(Provided given) {
    if (args.requests > kMaxRequests) main.bad_value(too_many_rows());
    args.provided = given;
    if (args.requests > 0) run(args, launch());
  }

  FromProbsArgs args{};
};

void verify_picks(PackedArgs values) {
  FromProbsCall call(values, "candidates");
  call.read_candidates();
  call.args.picks = call.ids_by_node(call.next("target_predict"));
  call.args.token_limit = INT32_MAX;
  call.read_node_outputs();
  call.verify(Provided::kPicks);
}

void verify_with_coins(PackedArgs values) {
  FromProbsCall call(values, "candidates");
  FromProbsArgs& args = call.args;
  call.read_candidates();
  const Argument coins = call.next("uniform_samples"),
                 last = call.next("uniform_samples_for_final_sampling");
  coins.expect_shape({args.requests, args.nodes});
  args.coins = {coins.data(), coins.stride(0), coins.stride(1), coins.reals().wide};
  last.expect_shape({args.requests});
  args.last_coin = last.one_each(last.reals(), args.requests);
  args.p = call.probabilities(call.next("target_probs"), args.nodes);
  args.sure = call.next("threshold_single").fraction();
  args.divisor = fmaxf(call.next("threshold_acc").fraction(), 1e-9f);
  args.inclusive = call.next_as<bool>();
  const bool subtracts = call.next_as<bool>(), uses_q = call.next_as<bool>();
  args.no_proposal = float(call.next_as<double>());
  // It is the last input or the first output.
  const Argument q = uses_q ? call.next("draft_probs") : call.next_written("draft_probs");
  if (q.is_given()) args.q = call.probabilities(q, args.nodes);
  args.subtracts = subtracts && q.is_given();
  call.read_node_outputs();
  if (uses_q && !q.is_given()) q.bad_value("is required with use_draft_prob");
  if (uses_q && args.max_depth + 1 < args.nodes) {
    call.main.bad_value("must not be wider than accept_index with use_draft_prob");
  }
  call.verify(uses_q ? Provided::kBoth : Provided::kTarget);
}

void verify_with_seed(PackedArgs values) {
  FromProbsCall call(values, "draft_token_ids");
  FromProbsArgs& args = call.args;
  read_chain_tokens(call.main, args);
  args.max_depth = args.nodes - 1;
  args.p = call.probabilities(call.next("target_probs"), args.nodes);
  args.q = call.probabilities(call.next("draft_probs"), args.nodes - 1);
  args.no_proposal = INFINITY;
  const Argument seed = call.next("seed"), offset = call.next("offset");
  args.seed = seed.one_each(seed.integers(), args.requests);
  args.offset = offset.one_each(offset.integers(), args.requests);
  args.out_passed.adds = call.next_as<bool>();
  args.out_accepted.adds = call.next_as<bool>();
  args.out_tokens = call.next_output<int32_t>("output_token_ids", {args.requests, args.nodes});
  args.out_passed.cells =
      call.next_output<int32_t>("maybe_output_accepted_token_num", {args.requests});
  args.out_accepted.cells =
      call.next_output<int32_t>("maybe_output_emitted_draft_token_num", {args.requests});
  call.verify(Provided::kBoth);
}

}  // namespace
}  // namespace specdec

SPECDEC_EXPORT(verify_picks)
SPECDEC_EXPORT(verify_with_coins)
SPECDEC_EXPORT(verify_with_seed)
