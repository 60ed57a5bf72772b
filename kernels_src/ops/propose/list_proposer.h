// Drafts from a row that is given as a list of tokens and their logits. All others are impossible.
#pragma once

#include "ops/propose/drafter.h"

namespace specdec {

struct ListScratch : ProposerScratch {
  Candidate given[kLongestList], sorted[kLongestList];
};

template <class Lanes>
class ListProposer : Drafter<Lanes> {
 public:
  SPECDEC_INLINE ListProposer(const ListProposeArgs& args, const Request& request, int row,
                              int64_t node, ListScratch& scratch)
      : Base(args, request, row, node, scratch.sorted, scratch),
        list_(args),
        given_(scratch.given) {}

  // Loads a row's list into the scratch memory. It needs no request, so a GPU can do this first.
  SPECDEC_INLINE static void load(const ListProposeArgs& args, int64_t index, int row,
                                  ListScratch& scratch) {
    struct Stored {
      Number id;
      uint32_t bits;
    };
    const Ids ids = args.given_ids.at(index, row);
    const Row logits = args.given_logits.at(index, row);
    Lanes::gather(
        logits.size, [&](int i) { return Stored{ids.at(0, i).load(), logits.load(i)}; },
        [&](int i, const Stored& stored) {
          const int64_t id = stored.id.integer();
          const bool exists = uint64_t(id) < uint64_t(args.id_limit);
          const int token = !exists                ? kNone
                            : args.target_ids.data ? args.target_ids.get(0, id)
                                                   : id;
          scratch.given[i] = {token, logits.decode(stored.bits)};
        });
  }

  // `edits` may be null.
  SPECDEC_INLINE void propose(const Edits* edits) {
    if (this->can_draft()) {
      edit(edits);
      sort();
    }
    this->write_drafts(false);
  }

 private:
  using Base = Drafter<Lanes>;
  using Base::args_, Base::request_, Base::row_, Base::best_, Base::count_;

  SPECDEC_INLINE int length() const { return list_.given_logits.first.size; }

  // Applies the bitmask, the edits and the mending, and counts the tokens that are left.
  SPECDEC_INLINE void edit(const Edits* edits) {
    const uint32_t* allowed =
        reinterpret_cast<const uint32_t*>(args_.allowed.at(request_.index, row_).data);
    bool has_infinity = false;
    Lanes::each(length(), [&](int i) {
      auto [token, logit] = given_[i];
      const bool is_allowed = uint32_t(token) < uint32_t(args_.target.first.size) &&
                              (!allowed || allowed[token / 32] >> token % 32 & 1);
      if (is_allowed && edits && edits->any())
        logit =
            edits->apply(args_.last_known(this->node_), token, edits->history().find(token), logit);
      given_[i].logit = is_allowed ? Mending{}.apply(logit) : -INFINITY;
      has_infinity |= given_[i].logit == INFINITY;
    });
    const Mending mending{uint16_t(Lanes::any(has_infinity) ? Mending::kHasInfinity : 0)};
    int possible = 0;
    Lanes::each(length(), [&](int i) {
      possible += (given_[i].logit = mending.apply(given_[i].logit)) > -INFINITY;
    });
    count_ = int(Lanes::total(float(possible)));
  }

  // A token that is listed twice keeps its order, and the verification flags it.
  SPECDEC_INLINE bool precedes(int a, int b) const {
    const Candidate x = given_[a], y = given_[b];
    return (x.logit > y.logit) | ((x.logit == y.logit) & (x.token < y.token + (a < b)));
  }

  SPECDEC_INLINE int rank_of(int entry) const {
    int rank = 0;
    for (int other = 0; other < length(); ++other) rank += precedes(other, entry);
    return rank;
  }

  // A head's list is in order, unless something has been edited.
  SPECDEC_INLINE bool is_sorted() const {
    bool has_swap = false;
    Lanes::each(count_, [&](int i) {
      has_swap |= given_[i].logit == -INFINITY || (i > 0 && precedes(i, i - 1));
    });
    return !Lanes::any(has_swap);
  }

  SPECDEC_INLINE void sort() {
    const bool keeps_order = is_sorted();
    Lanes::each(keeps_order ? count_ : length(), [&](int i) {
      if (given_[i].logit > -INFINITY) best_[keeps_order ? i : rank_of(i)] = given_[i];
    });
  }

  const ListProposeArgs& list_;
  Candidate* const given_;
};

}  // namespace specdec
