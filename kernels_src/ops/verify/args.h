// The arguments of a verification, and how a request's inputs are found in them.
#pragma once

#include <algorithm>

#include "core/launch.h"
#include "ops/logprobs/args.h"
#include "ops/tuner/tuner.h"
#include "rules/drawn.h"
#include "rules/request.h"

namespace specdec {

// `sample` is a verification with one node and no drafts.
struct VerifyArgs : Batch {
  int64_t requests;
  int nodes;  // per request, the root included

  Ids cu_rows;  // if given, `target` is packed, with `packed_rows` rows in all
  int64_t packed_rows;
  Ids slots;  // if given, these index `stop_tokens`, `draft`, and the settings that say so
  int64_t slot_count;
  bool target_by_slot;  // a request's slot is also its first row of `target`
  Ids tokens;           // column n - 1 holds the token of node n
  Ids parents;          // null for chains
  int children;         // not 0 if the call is to draw children instead, as ops/draft does
  bool releases_early;  // the next kernel, on a GPU
  bool has_marks;       // `tokens` may hold a `Mark`, and does for each node past a request's rows
  Output<int32_t> out_tokens, out_accepted, out_status, out_nodes;
  Setting settings[kSettingCount];
  bool settings_are_sglangs;  // see `SettingValues`

  bool has_filters;
  Ids stop_tokens;
  int stop_count;
  Output<float> out_logprobs;
  Output<int32_t> out_emitted, out_finish;

  bool has_edits;
  EditTables edit_tables;
  LogprobArgs logprobs;  // which take a second launch, unlike `out_logprobs`

  Tuner tuner;
  Ids tuner_slots;          // if they are not those of the call
  DescribedRow* described;  // scratch memory for the tuner, with room for each row of the target

  // The calls that are rare in an engine have no tuned kernels, so that its plugin builds quickly.
  bool takes_general_kernel;
};

void run(const VerifyArgs& args, const Launch& launch);

// A request's working memory: `nodes` of each of the two arrays, and then the index of its edits.
struct Scratch {
  Node* nodes;
  PausedVisit<float>* stack;

  SPECDEC_INLINE Scratch(void* memory, int count)
      : nodes(static_cast<Node*>(memory)),
        stack(reinterpret_cast<PausedVisit<float>*>(nodes + count)) {}

  SPECDEC_ANYWHERE static constexpr size_t bytes(int count, Rule rule) {
    const size_t visit = rule == Rule::kToken ? 0 : sizeof(PausedVisit<float>);
    return count * (sizeof(Node) + visit);
  }

  static size_t bytes(const VerifyArgs& args) {
    const size_t index = args.has_edits ? args.edit_tables.index_bytes(args.nodes) : 0;
    return bytes(std::max(args.nodes, args.children), args.rule) + index;
  }
};

// Whether a request's rows can be found only through its span.
SPECDEC_INLINE bool moves_rows(const VerifyArgs& args) {
  return args.cu_rows.data || args.target_by_slot;
}

SPECDEC_INLINE Span span_of(const VerifyArgs& args, int64_t request) {
  Span span{0, request, args.nodes};
  if (args.slots.data) {
    span.slot = args.slots.get(request, 0);
    if (uint64_t(span.slot) >= uint64_t(args.slot_count)) return {0, 0, 0};
    if (args.target_by_slot) span.first_row = span.slot;
  }
  if (!args.cu_rows.data) return span;
  const Number first = args.cu_rows.at(request, 0).load(),
               last = args.cu_rows.at(request + 1, 0).load();
  const int64_t begin = first.integer(), end = last.integer();
  const bool valid =
      0 <= begin && begin < end && end <= args.packed_rows && end - begin <= args.nodes;
  return {valid ? begin : 0, span.slot, valid ? int(end - begin) : 0};
}

// Where a node's inputs are. The root has no token, and a node past the last has nothing.
struct NodeCells {
  Cell token, parent;

  SPECDEC_INLINE NodeCells(const VerifyArgs& args, int64_t request, int n, bool is_tree)
      : token(args.tokens.at(request, n - 1)), parent(args.parents.at(request, n)) {
    if (n == 0 || n >= args.nodes) token.address = nullptr;
    if (!is_tree || n >= args.nodes) parent = {nullptr, {uint32_t(n - 1), 0, false}};
  }
};

SPECDEC_INLINE void fill_node(const VerifyArgs& args, int n, int64_t token, int64_t parent,
                              Node& node) {
  node.token = token >= Node::kUnused && token < args.token_limit ? int(token) : Node::kOutOfRange;
  node.parent = (n == 0 ? parent == kNone : uint64_t(parent) < n) ? int(parent) : Node::kOutOfRange;
  node.opened.token = OpenedNode::kClosed, node.opened.mending = {};
}

SPECDEC_INLINE void read_node(const VerifyArgs& args, int64_t request, int n, bool is_tree,
                              Node& node) {
  const NodeCells cells(args, request, n, is_tree);
  const Number token = cells.token.load(), parent = cells.parent.load();
  fill_node(args, n, token.integer(), parent.integer(), node);
}

SPECDEC_INLINE Mark mark_at(const VerifyArgs& args, int64_t request, int n) {
  return {n > 0 ? int(args.tokens.get(request, n - 1)) : 0};
}

// Comes after `read_node`, and gives the marked nodes their tokens.
template <class Lanes>
SPECDEC_INLINE void read_marks(const VerifyArgs& args, int64_t request, Node* nodes) {
  if (!args.has_marks) return;
  Lanes::each(args.nodes, [&](int n) {
    const Mark mark = mark_at(args, request, n);
    if (mark.exists())
      nodes[n].token = mark.token() < args.token_limit ? mark.token() : Node::kOutOfRange;
  });
}

// Reads a slot's edits, which may make its values invalid. `nodes` are those of its `Scratch`, and
// a bias has to be for one of `size` tokens.
template <class Lanes>
SPECDEC_INLINE void read_edits(const VerifyArgs& args, const EditTables& tables, int size,
                               int64_t slot, Node* nodes, bool is_spoiled, SettingValues& values,
                               Edits& edits) {
  void* const memory = reinterpret_cast<char*>(nodes) + Scratch::bytes(args.nodes, args.rule);
  Lanes::store(edits, Edits::read<Lanes>(tables, slot, args.convention, size,
                                         {nodes, args.nodes, !args.parents.data}, is_spoiled,
                                         values, memory));
}

template <class Lanes>
SPECDEC_INLINE void read_edits(const VerifyArgs& args, int64_t slot, Node* nodes, bool is_spoiled,
                               SettingValues& values, Edits& edits) {
  read_edits<Lanes>(args, args.edit_tables, args.target.first.size, slot, nodes, is_spoiled, values,
                    edits);
}

// Reads a request's settings from memory, one by one.
struct StoredSettings {
  const VerifyArgs& args;
  int64_t index, slot;

  SPECDEC_INLINE float real(int name) const { return load(args.settings[name]).real(); }
  SPECDEC_INLINE int64_t integer(int name) const { return load(args.settings[name]).integer(); }
  SPECDEC_INLINE Number load(const Setting& setting) const {
    return setting.at(setting.by_slot ? slot : index).load();
  }
};

}  // namespace specdec
