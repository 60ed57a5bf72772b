// The arguments of `propose`, which draws drafts and keeps the short q that it drew them from.
#pragma once

#include "ops/verify/args.h"

namespace specdec {

// `target` holds the drafter's rows. `nodes`, `tokens` and `parents` are the drafts so far, which
// only edits need.
//
// The rows of a smaller vocabulary are read in one of two ways. Bitmasks and edits go by the
// target's ids, so with those `vocabulary_map` gathers each row into the target's order. Otherwise
// only the listed tokens are translated, by `target_ids`.
struct ProposeArgs : VerifyArgs {
  int rows;  // per request
  int keep;
  Ids target_ids;

  // Row r is for the node `first_nodes[request, r] + r * node_step`.
  Setting first_nodes;
  int64_t first_node_step;
  int node_step;
  bool offsets_precede_drafts;  // each row's is the position before its draft

  // The lists go by slot to a caller's store, and else by request. They go by node if the store has
  // `stored_nodes`, and else by row.
  IdLists out_ids;
  ListOutput<float> out_probs;
  int list_length;
  bool stores_by_slot;
  int stored_nodes;
  Drawn drawn;  // laid out like the lists

  Ids out_drafts;  // `children` for each row
  int no_token;    // stands for a child that could not be drawn

  SPECDEC_INLINE int64_t node_of(int64_t request, int row) const {
    Cell cell = first_nodes.at(request);
    cell.address += row * first_node_step;
    const int64_t first = cell.load().integer();
    return uint64_t(first) < kMaxNodes ? first + row * node_step : kMaxNodes;
  }

  // Edits count the path as far as it is given. The rest of a chain only brings `min_tokens`
  // nearer.
  SPECDEC_INLINE int last_known(int64_t node) const { return lesser<int64_t>(node, nodes - 1); }
};

// The same for rows that are lists. `target` then gives only the number of the target's tokens.
struct ListProposeArgs : ProposeArgs {
  IdLists given_ids;
  Rows given_logits;
  int id_limit;  // An entry with any other id is a gap.
};

void run(const ProposeArgs& args, const Launch& launch);
void run(const ListProposeArgs& args, const Launch& launch);

// A bias may be for one of the target's tokens that the drafter lacks.
template <class Lanes>
SPECDEC_INLINE void read_edits(const ProposeArgs& args, int64_t slot, int64_t node, Node* nodes,
                               bool is_spoiled, SettingValues& values, Edits& edits) {
  values.integer[kMinTokens] -= node - args.last_known(node);
  read_edits<Lanes>(args, args.edit_tables, kMaxVocabulary, slot, nodes, is_spoiled, values, edits);
}

}  // namespace specdec
