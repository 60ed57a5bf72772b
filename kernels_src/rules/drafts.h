// The drafts on the path to a node, which count as part of the text when its row is edited.
#pragma once

#include "core/views.h"
#include "rules/tree.h"

namespace specdec {

struct Drafts {
  const Node* nodes;
  int count;  // with the root
  bool is_chain;

  SPECDEC_INLINE int parent_of(int node) const { return is_chain ? node - 1 : nodes[node].parent; }

  // The tokens of all but the root.
  SPECDEC_INLINE Ids from_the_last() const {
    return {reinterpret_cast<const char*>(&nodes[count - 1].token), 0, -int64_t(sizeof(Node))};
  }

  // The deepest of `node` and its ancestors that does not come after `limit`.
  SPECDEC_INLINE int climb(int node, int limit) const {
    if (is_chain) return lesser(node, limit);
    SPECDEC_NO_UNROLL
    while (node > limit) node = nodes[node].parent;
    return node;
  }

  SPECDEC_INLINE bool is_shallower(int node, int depth) const {
    if (is_chain) return node < depth;
    SPECDEC_NO_UNROLL
    for (; node > 0 && depth > 0; node = nodes[node].parent) --depth;
    return depth > 0;
  }

  SPECDEC_INLINE int count_on_path(int node, int token) const {
    int count = 0;
    SPECDEC_NO_UNROLL
    for (; node > 0; node = parent_of(node)) count += nodes[node].token == token;
    return count;
  }
};

}  // namespace specdec
