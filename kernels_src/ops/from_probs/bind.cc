#include "abi/engines.h"
#include "ffi/tokens.h"
#include "ops/from_probs/args.h"

namespace specdec {
namespace {

// Checks the fields of a call, and reads them into `args`.
class FromProbsCall {
 public:
  explicit FromProbsCall(const Values& values) : values_(values) {}

  void read_candidates(const fields::Candidates& f) {
    read_tokens_with_root(f.candidates, args);
    if (args.requests * args.nodes > INT32_MAX)
      f.candidates.bad_value("has more nodes than int32 numbers");
    if (f.is_tree.as<bool>()) {
      ids_by_node(f.retrive_index);
      args.first_child = ids_by_node(f.retrive_next_token);
      args.next_sibling = ids_by_node(f.retrive_next_sibling);
    }
  }

  void read_node_outputs(const fields::Candidates& f) {
    const Argument &predicts = f.predicts, &rows = f.accept_index;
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
    args.out_accepted.cells = f.accept_token_num.output<int32_t>({args.requests});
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
    if (args.requests > kMaxRequests) values_.main().bad_value(too_many_rows());
    args.provided = given;
    if (args.requests > 0) run(args, values_.launch());
  }

  FromProbsArgs args{};

 private:
  const Values& values_;
};

void verify_picks(const fields::verify_picks& f) {
  FromProbsCall call(f.in);
  call.read_candidates(f.tree);
  call.args.picks = call.ids_by_node(f.target_predict);
  call.args.token_limit = INT32_MAX;
  call.read_node_outputs(f.tree);
  call.verify(Provided::kPicks);
}

void verify_with_coins(const fields::verify_with_coins& f) {
  FromProbsCall call(f.in);
  FromProbsArgs& args = call.args;
  call.read_candidates(f.tree);
  const Argument &coins = f.uniform_samples, &last = f.uniform_samples_for_final_sampling;
  coins.expect_shape({args.requests, args.nodes});
  args.coins = {coins.data(), coins.stride(0), coins.stride(1), coins.reals().wide};
  last.expect_shape({args.requests});
  args.last_coin = last.one_each(last.reals(), args.requests);
  args.p = call.probabilities(f.target_probs, args.nodes);
  args.sure = f.threshold_single.fraction();
  args.divisor = fmaxf(f.threshold_acc.fraction(), 1e-9f);
  args.inclusive = f.inclusive.as<bool>();
  const bool uses_q = f.no_proposal.is_given();
  if (uses_q) args.no_proposal = f.no_proposal.reals().at(0).load().real();
  const Argument q = uses_q ? Argument(f.q) : Argument(f.rejected_probs);
  if (q.is_given()) args.q = call.probabilities(q, args.nodes);
  args.subtracts = f.subtracts.as<bool>() && q.is_given();
  call.read_node_outputs(f.tree);
  if (uses_q && !q.is_given()) q.bad_value("is required with use_draft_prob");
  if (uses_q && args.max_depth + 1 < args.nodes) {
    f.tree.candidates.bad_value("must not be wider than accept_index with use_draft_prob");
  }
  call.verify(uses_q ? Provided::kBoth : Provided::kTarget);
}

void verify_with_seed(const fields::verify_with_seed& f) {
  FromProbsCall call(f.in);
  FromProbsArgs& args = call.args;
  read_chain_tokens(f.draft_token_ids, args);
  args.max_depth = args.nodes - 1;
  args.p = call.probabilities(f.target_probs, args.nodes);
  args.q = call.probabilities(f.draft_probs, args.nodes - 1);
  args.no_proposal = INFINITY;
  args.seed = f.seed.one_each(f.seed.integers(), args.requests);
  args.offset = f.offset.one_each(f.offset.integers(), args.requests);
  args.out_passed.adds = f.adds_to_passed.as<bool>();
  args.out_accepted.adds = f.adds_to_emitted.as<bool>();
  args.out_tokens = f.out_tokens.output<int32_t>({args.requests, args.nodes});
  args.out_passed.cells = f.out_passed.output<int32_t>({args.requests});
  args.out_accepted.cells = f.out_emitted.output<int32_t>({args.requests});
  call.verify(Provided::kBoth);
}

}  // namespace
}  // namespace specdec

SPECDEC_EXPORT(verify_picks)
SPECDEC_EXPORT(verify_with_coins)
SPECDEC_EXPORT(verify_with_seed)
