// What a q remembers of the drafts that were drawn from it.
//
// A caller may drop a draft after seeing its token, to save a row of the target. The drafts that
// remain then no longer follow q. So the dropped one is put back, as a node without a row: it is
// judged like any other, and if it stands, it is the last token of the step.
#pragma once

#include "core/views.h"

namespace specdec {

// A [slots, nodes, 1 + capacity] tensor: for each node a header, and then its first children.
struct Drawn {
  ListOutput<int32_t> cells;  // null if q remembers nothing
  int capacity;

  struct Header {
    int count;  // 0 if no children are known
    Drafting drafting;
  };

  SPECDEC_INLINE Header header(int64_t slot, int node) const {
    const int32_t bits = *cells.at(slot, node, 0);
    return {bits & 0xffff, Drafting(bits >> 16)};
  }

  SPECDEC_INLINE void put_header(int64_t slot, int node, Header header) const {
    if (cells.data) cells.put(slot, node, 0, header.count | int(header.drafting) << 16);
  }

  // The root's draw begins a step. It clears the nodes that its call leaves out, in case the last
  // verification was given a copy of the store. `node_of(row)` names those of the call.
  template <class Lanes, class NodeOf>
  SPECDEC_INLINE void begin_step(int64_t slot, int nodes, int rows, NodeOf node_of) const {
    Lanes::each(cells.data && rows < nodes ? nodes : 0, [&](int node) {
      bool is_drawn_now = false;
      SPECDEC_NO_UNROLL
      for (int row = 0; row < rows; ++row) is_drawn_now |= node_of(row) == node;
      if (!is_drawn_now) put_header(slot, node, {});
    });
  }

  SPECDEC_INLINE int child(int64_t slot, int node, int number) const {
    return *cells.at(slot, node, 1 + number);
  }

  SPECDEC_INLINE void put_child(int64_t slot, int node, int number, int token) const {
    if (cells.data && number < capacity) cells.put(slot, node, 1 + number, token);
  }
};

// Among the drafts that ops/drawn gives a verification, this stands for a node without a row.
struct Mark {
  static constexpr int kFirst = -4;  // Marks lie below the other stand-ins for a token.

  int bits;

  // `token` may be -1. A node `is_edited` if the caller did anything else to it than drop it.
  SPECDEC_INLINE static int of(int token, bool is_edited) {
    return kFirst - 2 * (token + 1) - is_edited;
  }

  SPECDEC_INLINE bool exists() const { return bits <= kFirst; }
  SPECDEC_INLINE int token() const { return (kFirst - bits) / 2 - 1; }
  SPECDEC_INLINE bool is_edited() const { return exists() & bits; }
};

}  // namespace specdec
