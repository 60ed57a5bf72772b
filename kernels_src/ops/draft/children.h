// Draws the children of one node from its row of draft logits, with one pass for each.
#pragma once

#include "ops/verify/args.h"

namespace specdec {

// Whether the request's drafts will be verified as fixed ones, however they are drawn.
SPECDEC_INLINE bool is_draft_invariant(const VerifyArgs& args, const Request& request) {
  return StoredSettings{args, request.index, request.span.slot}.integer(kDraftInvariant);
}

// A single such draft stands most often if it is drawn with the random numbers of the target's own
// token, and several do if they are the likeliest.
SPECDEC_INLINE Drafting drafting_for(const VerifyArgs& args, const Request& request,
                                     bool is_invariant) {
  if (request.scale == 0.f || (is_invariant && args.children > 1)) return Drafting::kFixed;
  return args.drafting;
}

SPECDEC_INLINE Noise noise_of_target(const Request& request, int64_t depth) {
  return Noise::of(request.key, request.offset + depth, Purpose::kSample, 0);
}

// The child that is chosen in a turn.
struct Child {
  int number;
  bool is_fixed;  // it is the likeliest token that is left

  // The sampled child of a mixed node is drawn last and verified first.
  SPECDEC_INLINE Child(Drafting drafting, int turn, int count)
      : number(drafting != Drafting::kMixed ? turn
               : turn + 1 == count          ? 0
                                            : turn + 1),
        is_fixed(drafting == Drafting::kFixed || (drafting == Drafting::kMixed && number > 0)) {}

  SPECDEC_INLINE Noise noise(const Request& request, int node) const {
    return Noise::of(request.key, request.offset, Purpose::kDraft, node).for_child(number);
  }
};

// `args.target` holds the rows, `args.tokens` their node numbers, and `args.out_tokens` has a row
// of `args.children` tokens for each. `chosen` has room for as many nodes.
template <class Passes>
SPECDEC_INLINE void draw_children(const VerifyArgs& args, const Request& request, int row,
                                  Passes& passes, Node* chosen) {
  using Lanes = typename Passes::Lanes;
  const int count = args.children;
  const int64_t node = args.tokens.get(request.index, row);
  const bool is_invariant = is_draft_invariant(args, request);
  const Drafting drafting = drafting_for(args, request, is_invariant);
  bool exhausted = request.status || uint64_t(node) >= kMaxNodes;
  for (int turn = 0; turn < count; ++turn) {
    const Child child(drafting, turn, count);
    Pass pass{};
    pass.kind = Pass::kRowStats;
    pass.p.row = args.target.at(request.index, row);
    pass.argmax = child.is_fixed;
    pass.draws = !pass.argmax;
    pass.p.scale = pass.draws ? request.scale : 0.f;
    pass.noise = is_invariant ? noise_of_target(request, node) : child.noise(request, int(node));
    pass.without = {chosen, 0, 0, drafting == Drafting::kWithReplacement ? 0 : turn};
    int token = Node::kUnused;
    if (!exhausted) {
      passes.start(pass);
      const Reduction reduction = passes.finish(pass).p;
      exhausted = !is_finite(reduction.max);
      if (!exhausted) token = reduction.token;
    }
    Lanes::store(chosen[turn].token, token);
    Lanes::store(chosen[turn].parent, int16_t(0));
    Lanes::each(1, [&](int) {
      args.out_tokens.put(request.index * args.nodes + row, child.number, token);
    });
  }
}

}  // namespace specdec
