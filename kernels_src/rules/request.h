// The arguments of a verification, and one request's share of them.
#pragma once

#include "rules/noise.h"
#include "rules/tree.h"
#include "rules/views.h"

namespace specdec {

enum SettingName { kTemperature, kDraftTemperature, kSeed, kOffset, kSettingCount };

// `sample` is a verification with one node and no drafts.
struct VerifyArgs {
  int64_t requests;
  int nodes;  // per request, the root included

  Rows target;
  Ids cu_rows;  // if given, `target` is packed, with `packed_rows` rows in all
  int64_t packed_rows;
  Rows draft;  // null for fixed drafts
  Ids tokens;  // column n - 1 holds the token of node n

  Setting settings[kSettingCount];
  bool seed_is_shared;

  Output<int32_t> out_tokens, out_accepted, out_status;
};

// Where a request's target rows are.
struct Span {
  int64_t first_row;
  int rows;  // 0 if `cu_rows` makes no sense here
};

SPECDEC_INLINE Span span_of(const VerifyArgs& args, int64_t request) {
  if (!args.cu_rows.data) return {0, args.nodes};
  const int64_t begin = args.cu_rows.at(request, 0).load().integer();
  const int64_t end = args.cu_rows.at(request + 1, 0).load().integer();
  const bool valid =
      0 <= begin && begin < end && end <= args.packed_rows && end - begin <= args.nodes;
  return valid ? Span{begin, int(end - begin)} : Span{0, 0};
}

// Where a node's inputs are. The root, and a node past the last, have none.
struct NodeCells {
  Cell token;

  SPECDEC_INLINE NodeCells(const VerifyArgs& args, int64_t request, int n)
      : token(args.tokens.at(request, n - 1)) {
    if (n == 0 || n >= args.nodes) token.address = nullptr;
  }
};

SPECDEC_INLINE void fill_node(const VerifyArgs& args, int n, Number token_number, Node& node) {
  const int64_t token = token_number.integer();
  const bool valid = token >= Node::kUnused && token < args.target.first.size;
  node.token = valid ? int(token) : Node::kOutOfRange;
  node.parent = n - 1;
}

SPECDEC_INLINE void read_node(const VerifyArgs& args, int64_t request, int n, Node& node) {
  fill_node(args, n, NodeCells(args, request, n).token.load(), node);
}

struct Request {
  int64_t index;
  Span span;
  uint64_t key, offset;
  float scale;        // 0 for a greedy request
  float draft_scale;  // 0 unless the drafts were sampled and q is to be used
  int status;

  // `values` gives this request's `real(name)` and `integer(name)` for each setting.
  template <class Values>
  SPECDEC_INLINE Request(const VerifyArgs& args, int64_t request, Span rows, const Values& values)
      : index(request), span(rows), status(rows.rows == 0 ? kBadLayout : 0) {
    const float temperature = values.real(kTemperature);
    const float draft_temperature = values.real(kDraftTemperature);
    key = values.integer(kSeed);
    offset = values.integer(kOffset);
    if (args.seed_is_shared) key = key_for_row(key, index);

    const bool valid = is_valid_temperature(temperature) && is_valid_temperature(draft_temperature);
    if (!valid) status |= kBadSetting;
    scale = valid ? scale_of(temperature) : 0.f;
    draft_scale = 0.f;
    if (args.draft.first.data && scale > 0.f) {
      draft_scale = args.draft.first.holds_probabilities ? 1.f : scale_of(draft_temperature);
    }
  }
};

}  // namespace specdec
