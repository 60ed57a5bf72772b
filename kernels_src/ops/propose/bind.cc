#include "ffi/drawn.h"
#include "ops/propose/args.h"
#include "ops/verify/call.h"

namespace specdec {
namespace {

// Assumes that the rows of a smaller vocabulary are gathered into the target's order.
void read_rows(Call& call, const fields::Vocabulary& vocabulary) {
  const Argument &logits = call.logits, &places = vocabulary.draft_columns,
                 &ids = vocabulary.target_ids;
  call.args.requests = logits.size(0);
  call.set_target(logits.row());
  call.args.token_limit = kMaxVocabulary;
  if (!places.is_given()) return;
  if (logits.size(-1) != ids.size(0))
    logits.bad_shape("[..., " + std::to_string(ids.size(0)) +
                     "], a logit for each token of draft_vocabulary");
  call.args.vocabulary_map = {reinterpret_cast<const int32_t*>(places.data()), int(places.size(0))};
  call.args.target.first.size = call.args.vocabulary_map.size;
}

// A list's ids are translated as they are read. A bitmask allows no token past its last word.
void read_listed_rows(Call& call, const fields::propose& f) {
  const Argument &logits = call.logits, &ids = f.draft_ids, &mask = f.sampling.token_bitmask;
  if (logits.size(-1) < 1 || logits.size(-1) > kLongestList)
    logits.bad_shape("[..., M] with M from 1 to " + std::to_string(kLongestList));
  const auto shape = ids.shape(), needed = logits.shape();
  if (!std::equal(shape.begin(), shape.end(), needed.begin(), needed.end()))
    ids.bad_shape(shape_text(needed) + ", like its logits");
  call.args.requests = logits.size(0);
  call.set_target(logits.row());
  call.args.token_limit = kMaxVocabulary;
  call.args.target.first.size =
      mask.is_given() ? int(std::clamp<int64_t>(mask.size(-1) * 32, 1, kMaxVocabulary))
                      : kMaxVocabulary;
}

ListProposeArgs with_lists(const ProposeArgs& args, const fields::propose& f) {
  const Argument &ids = f.draft_ids, &target_ids = f.vocabulary.target_ids;
  ListProposeArgs own{
      args, {ids.ids(), ids.rank() == 3 ? ids.stride(1) : 0}, args.target, kMaxVocabulary};
  own.given_logits.first.size = int(ids.size(-1));
  if (target_ids.is_given())
    own.target_ids = target_ids.ids(), own.id_limit = int(target_ids.size(0));
  return own;
}

void read_path(Call& call, const Argument& tokens, const Argument& parents) {
  const int64_t requests = call.args.requests;
  call.args.nodes = 1;
  if (!tokens.is_given()) {
    if (parents.is_given()) tokens.bad_value("is needed for parents");
    return;
  }
  parents.is_given() ? read_tokens_with_root(tokens, call.args)
                     : read_chain_tokens(tokens, call.args);
  tokens.expect_shape({requests, tokens.size(1)});
  if (parents.is_given()) call.args.parents = parents.ids_for_each(requests, call.args.nodes);
}

// A number is that of the first row. A tensor with dimensions gives each row's own.
void read_nodes(const Argument& node, bool has_rows, ProposeArgs& args) {
  args.first_nodes = node.integers();
  if (!node.is_tensor() || node.rank() == 0) {
    args.node_step = 1;
  } else if (has_rows) {
    const Ids each = node.ids_for_each(args.requests, args.rows);
    args.first_nodes.stride = each.stride, args.first_node_step = each.step;
  } else {
    args.first_nodes = node.one_each(args.first_nodes, args.requests);
  }
}

// Returns how many nodes the lists are for.
int64_t read_lists(Call& call, const fields::propose& f, ProposeArgs& args) {
  const Argument &ids = f.out_ids, &probs = f.out_probs;
  const bool is_store = f.is_store.as<bool>();
  const int64_t owners = is_store ? call.slots_of(ids) : args.requests, length = ids.size(-1);
  const bool has_nodes = ids.rank() == 3;
  if (ids.size(0) != owners || !(has_nodes || (ids.rank() == 2 && call.logits.rank() == 2)))
    ids.bad_shape("[" + std::to_string(owners) + ", nodes, keep]");
  if (length < args.keep || length > kLongestList)
    ids.bad_shape("[..., M] with M from keep, which is " + std::to_string(args.keep) + ", to " +
                  std::to_string(kLongestList));
  const Output<float> values = has_nodes ? probs.output<float>({owners, ids.size(1), length})
                                         : probs.output<float>({owners, length});
  args.out_ids = {ids.ids(), ids.stride(1)};
  args.out_probs = {values.data, values.stride, probs.stride(1), values.step};
  args.drawn = drawn_like(f.out_drawn, ids);
  args.list_length = int(length), args.stores_by_slot = is_store;
  args.stored_nodes = is_store && has_nodes ? int(lesser<int64_t>(ids.size(1), kMaxNodes)) : 0;
  return is_store && has_nodes ? args.stored_nodes : kMaxNodes;
}

// specdec_jit has checked the rank of the logits, `keep` and `children`, and made the tokens.
void propose(const fields::propose& f) {
  Call call(f.in);
  const Argument &target_ids = f.vocabulary.target_ids, &node = f.node;
  const bool has_rows = call.logits.rank() == 3;
  if (f.offsets_go_by_row.as<bool>()) call.settings_by_slot = ~(1u << kOffset);
  const bool is_listed = f.draft_ids.is_given();
  is_listed ? read_listed_rows(call, f) : read_rows(call, f.vocabulary);
  read_path(call, f.draft_tokens, f.parents);
  call.read_sampling(f.sampling);
  ProposeArgs args{call.args, has_rows ? int(call.logits.size(1)) : 1, f.keep.as<int>()};
  if (target_ids.is_given() && !is_listed && !args.has_edits && !args.allowed.first.data) {
    args.target.first.size = int(target_ids.size(0));
    args.vocabulary_map = {}, args.target_ids = target_ids.ids();
    args.target_ids.stride = 0;
  }
  args.offsets_precede_drafts = f.offsets_precede_drafts.as<bool>();
  args.settings_are_sglangs = f.settings_are_sglangs.as<bool>();
  args.tuner = tuner_in(f.tuning);
  args.no_token = f.no_token.as<int>();
  args.children = f.children.as<int>(), args.drafting = f.drafting.as<Drafting>();
  read_nodes(node, has_rows, args);
  const int width = f.out_drafts.width();
  args.out_drafts = {f.out_drafts.data(), args.children * width, width, width == 8};
  const int64_t stored = read_lists(call, f, args);
  int64_t nodes = args.parents.data ? lesser<int64_t>(stored, args.nodes) : stored;
  if (args.tuner.tunings) nodes = lesser<int64_t>(nodes, args.tuner.nodes);
  if (!node.is_tensor() && (node.integer() < 0 || node.integer() > nodes - args.rows)) {
    node.bad_value("must leave room for " + std::to_string(args.rows) + " of " +
                   std::to_string(nodes) + " nodes, got " + std::to_string(node.integer()));
  }
  if (stored == 0 && args.rows > 0) node.bad_value("cannot be stored, as out has no nodes");
  if (args.rows == 0) return;
  if (!is_listed) return call.launch_with(args);
  ListProposeArgs listed = with_lists(args, f);
  call.launch_with(listed);
}

}  // namespace
}  // namespace specdec

SPECDEC_EXPORT(propose)
