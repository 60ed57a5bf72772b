// The tasks that keep a q true to its drafts. rules/drawn.h says why.
#pragma once

#include <variant>

#include "ops/verify/args.h"

namespace specdec {

// An item is a tile of a row that `draw_children` has drawn from. Keeps that row as a q: divided by
// its temperature, so that a verification needs to be told nothing else.
struct KeepRows {
  Rows source;
  int rows;  // per request
  Ids nodes, slots;
  Setting temperatures;
  int32_t* drafts;
  int children;
  Drafting drafting;

  // A store goes by slot and node, and any other output by request and row.
  bool is_store;
  int64_t slot_count;
  int node_count, size;
  ListOutput<float> log_weights;
  Drawn drawn;

  template <class Lanes>
  SPECDEC_INLINE void apply(int64_t item) const {
    const uint32_t tiles = tile_count(size), number = uint32_t(item) / tiles;
    const int tile = uint32_t(item) % tiles, row = number % rows, request = number / rows;
    const int64_t slot = slots.data ? slots.get(request, 0) : request;
    const int64_t node = is_store ? nodes.get(request, row) : row;
    int32_t* own = drafts + int64_t(number) * children;
    if (uint64_t(slot) >= uint64_t(slot_count) || uint64_t(node) >= uint64_t(node_count))
      return Lanes::each(tile == 0 ? children : 0, [&](int child) { own[child] = kNone; });

    const Row logits = source.at(request, row);
    const float scale = scale_of(temperatures.at(slot).load().real()) * kLn2;
    // Subtracting a likely token's logit first keeps a tiny temperature from overflowing.
    const int anchor = own[drafting == Drafting::kMixed && scale > 0.f && children > 1];
    const float base = anchor < 0 ? 0.f : logits.logit(anchor);
    Lanes::each(lesser(kTileSize, size - tile * kTileSize), [&](int place) {
      const int token = tile * kTileSize + place;
      const float greedy = token == anchor ? 0.f : -INFINITY;
      log_weights.put(slot, node, token,
                      scale > 0.f ? (logits.logit(token) - base) * scale : greedy);
    });
    if (is_store && node == 0 && tile == 0)
      drawn.begin_step<Lanes>(slot, node_count, rows,
                              [&](int own) { return nodes.get(request, own); });
    Lanes::each(tile == 0 ? children : 0, [&](int child) {
      drawn.put_child(slot, node, child, own[child]);
      if (child == 0) drawn.put_header(slot, node, {scale > 0.f ? children : 0, drafting});
    });
  }
};

// An item is a request. Compares its drafts with those that were drawn, and marks the ones that
// have been dropped or edited. q then forgets them, as a later step must not judge them again.
struct RestoreDrafts : VerifyArgs {
  Drawn drawn;
  Ids marked;  // like `tokens`

  template <class Lanes>
  SPECDEC_INLINE void apply(int64_t request) const {
    const Span span = span_of(*this, request);
    // Whatever follows the end of a chain is padding, and may hold anything.
    const auto ends = [&](int n) { return n >= span.rows || tokens.get(request, n - 1) < 0; };
    const int end = parents.data ? kNone : Lanes::first(1, nodes, ends);
    Lanes::each(nodes - 1, [&](int column) {
      const bool is_padding = span.rows == 0 || (end != kNone && column >= end);
      marked.set(request, column, is_padding ? Node::kUnused : restored(request, span, column + 1));
    });
    const int lists = span.rows == 0 ? 0 : nodes - !parents.data;
    Lanes::each(lists, [&](int node) { drawn.put_header(span.slot, node, {}); });
  }

 private:
  SPECDEC_INLINE int restored(int64_t request, const Span& span, int n) const {
    const int64_t raw = tokens.get(request, n - 1);
    const int given = raw >= Node::kUnused && raw < kMaxVocabulary ? int(raw) : Node::kOutOfRange;
    const int kept = n < span.rows ? given : Node::kUnused;
    const int64_t parent = parents.data ? parents.get(request, n) : n - 1;
    if (uint64_t(parent) >= uint64_t(n)) return kept;

    const Drawn::Header header = drawn.header(span.slot, parent);
    const int number = children_in(request, parent, parent + 1, n);
    if (header.count == 0 || (number >= drawn.capacity && number < header.count)) {
      // Nothing is known. A mixed node's first child was drawn from all tokens but its siblings'.
      const bool is_needed = drafting == Drafting::kMixed && given >= 0 && kept != given;
      return is_needed ? Mark::of(given, false) : kept;
    }
    const int wanted = child_of(span.slot, parent, number, header);
    if (wanted < 0) return kept == Node::kUnused ? kept : Mark::of(Node::kUnused, true);

    const bool lacks_siblings = drafting == Drafting::kMixed &&
                                child_of(span.slot, parent, number + 1, header) >= 0 &&
                                children_in(request, parent, n + 1, nodes) == 0;
    // A first child is a plain draw from q, unless it is that of a mixed node.
    const bool is_plain =
        number == 0 && header.drafting != Drafting::kMixed && drafting != Drafting::kMixed;
    const bool is_misdeclared = header.count > 1 && header.drafting != drafting && !is_plain;
    const bool is_replaced = kept != wanted && kept != Node::kUnused;
    const bool is_edited = is_replaced || lacks_siblings || is_misdeclared;
    return kept == wanted && !is_edited ? kept : Mark::of(wanted, is_edited);
  }

  // Returns -1 for a child that was not drawn, or is not remembered.
  SPECDEC_INLINE int child_of(int64_t slot, int node, int number, Drawn::Header header) const {
    if (number >= lesser(header.count, drawn.capacity)) return kNone;
    const int token = drawn.child(slot, node, number);
    return uint32_t(token) < kMaxVocabulary ? token : kNone;
  }

  SPECDEC_INLINE int children_in(int64_t request, int parent, int begin, int end) const {
    int count = 0;
    SPECDEC_NO_UNROLL
    for (int n = begin; parents.data && n < end; ++n) count += parents.get(request, n) == parent;
    return count;
  }
};

using DrawnTask = std::variant<KeepRows, RestoreDrafts>;

void run(const DrawnTask& task, int64_t items, const Launch& launch);

}  // namespace specdec
