// Reads a tensor of drafts into an op's `requests`, `nodes` and `tokens`. Column n - 1 of those
// tokens then holds the token of node n.
#pragma once

#include "ffi/argument.h"

namespace specdec {

template <class Args>
void read_chain_tokens(const Argument& drafts, Args& args) {
  if (drafts.rank() != 2 || drafts.size(1) >= kMaxNodes) {
    drafts.bad_shape("[B, K] with K at most " + std::to_string(kMaxNodes - 1));
  }
  args.requests = drafts.size(0);
  args.nodes = int(drafts.size(1)) + 1;
  args.tokens = drafts.ids();
}

template <class Args>
void read_tokens_with_root(const Argument& tokens, Args& args) {
  if (tokens.rank() != 2 || tokens.size(1) < 1 || tokens.size(1) > kMaxNodes) {
    tokens.bad_shape("[B, N] with N from 1 to " + std::to_string(kMaxNodes));
  }
  args.requests = tokens.size(0);
  args.nodes = int(tokens.size(1));
  args.tokens = tokens.ids();
  args.tokens.data += args.tokens.step;
}

}  // namespace specdec
