#include "ops/propose/args.h"
#include "ops/verify/call.h"

namespace specdec {
namespace {

// Assumes that a smaller vocabulary is gathered, and returns its `target_ids` in case it is not.
Argument read_rows(Call& call) {
  const Argument &logits = call.logits, places = call.next("draft_vocabulary"),
                 ids = call.next("draft_vocabulary");
  call.args.requests = logits.size(0);
  call.set_target(logits.row());
  call.args.token_limit = kMaxVocabulary;
  if (!places.is_given()) return ids;
  if (logits.size(-1) != ids.size(0))
    logits.bad_shape("[..., " + std::to_string(ids.size(0)) +
                     "], a logit for each token of draft_vocabulary");
  call.args.vocabulary_map = {reinterpret_cast<const int32_t*>(places.data()), int(places.size(0))};
  call.args.target.first.size = call.args.vocabulary_map.size;
  return ids;
}

void read_path(Call& call) {
  const Argument tokens = call.next("draft_tokens"), parents = call.next("parents");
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
int64_t read_lists(Call& call, bool is_store, ProposeArgs& args) {
  const Argument ids = call.next_written("out.ids"), probs = call.next_written("out.probs");
  const int64_t owners = is_store ? call.slots_of(ids) : args.requests, length = ids.size(-1);
  const bool has_nodes = ids.rank() == 3;
  if (ids.size(0) != owners || !(has_nodes || (ids.rank() == 2 && call.logits.rank() == 2)))
    ids.bad_shape("[" + std::to_string(owners) + ", nodes, keep]");
  if (length < args.keep || length > DraftList::kLongest)
    ids.bad_shape("[..., M] with M from keep, which is " + std::to_string(args.keep) + ", to " +
                  std::to_string(DraftList::kLongest));
  const Output<float> values = has_nodes ? probs.output<float>({owners, ids.size(1), length})
                                         : probs.output<float>({owners, length});
  args.out_ids = {ids.ids(), ids.stride(1)};
  args.out_probs = {values.data, values.stride, probs.stride(1), values.step};
  args.list_length = int(length), args.stores_by_slot = is_store;
  args.stored_nodes = is_store && has_nodes ? int(lesser<int64_t>(ids.size(1), kMaxNodes)) : 0;
  return is_store && has_nodes ? args.stored_nodes : kMaxNodes;
}

// specdec_jit has checked the rank of the logits, `keep` and `children`, and made the tokens.
void propose_with(Call& call, int no_token) {
  const bool has_rows = call.logits.rank() == 3;
  const Argument target_ids = read_rows(call);
  read_path(call);
  call.read_sampling();
  ProposeArgs args{call.args, has_rows ? int(call.logits.size(1)) : 1, call.next_as<int>()};
  if (target_ids.is_given() && !args.has_edits && !args.allowed.first.data) {
    args.target.first.size = int(target_ids.size(0));
    args.vocabulary_map = {}, args.target_ids = target_ids.ids();
    args.target_ids.stride = 0;
  }
  args.no_token = no_token;
  args.children = call.next_as<int>(), args.drafting = Drafting(call.next_as<int>());
  const Argument node = call.next("node");
  read_nodes(node, has_rows, args);
  const bool is_store = call.next_as<bool>();
  args.out_drafts =
      call.next_written("the drafts").ids_for_each(args.requests * args.rows, args.children);
  const int64_t stored = read_lists(call, is_store, args);
  const int64_t nodes = args.parents.data ? lesser<int64_t>(stored, args.nodes) : stored;
  if (!node.is_tensor() && (node.integer() < 0 || node.integer() > nodes - args.rows)) {
    node.bad_value("must leave room for " + std::to_string(args.rows) + " of " +
                   std::to_string(nodes) + " nodes, got " + std::to_string(node.integer()));
  }
  if (stored == 0 && args.rows > 0) node.bad_value("cannot be stored, as out has no nodes");
  if (args.rows > 0) call.launch_with(args);
}

void propose(PackedArgs values) {
  Call call(values, "draft_logits");
  propose_with(call, kNone);
}

// For an engine whose offsets go by row, and which embeds the drafts of its padding rows too.
void propose_padded(PackedArgs values) {
  Call call(values, "draft_logits");
  call.settings_by_slot = ~(1u << kOffset);
  propose_with(call, 0);
}

}  // namespace
}  // namespace specdec

SPECDEC_EXPORT(propose)
SPECDEC_EXPORT(propose_padded)
