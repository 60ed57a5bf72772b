// What penalties, biases and a minimum length do to the target's logits.
//
// A backend edits each tile in float32 as it reads it, and the rules edit each single logit that
// they look up. So the passes and the rules see the row that an engine would have made in a float32
// copy, and need to know nothing else about edits.
#pragma once

#include "core/history.h"
#include "core/views.h"
#include "rules/settings.h"
#include "rules/tree.h"

namespace specdec {

// A list of tokens for each slot, padded with -1.
struct TokenLists {
  Ids ids;
  int count;
};

// The tensors of a batch's edits. Their numbers are settings.
struct EditTables {
  History history;
  TokenLists biased, stops;
  Ids biases;  // real numbers, laid out like `biased`
};

// One request's three penalties. They are applied to every entry of its history, so this has no
// branch, and a GPU gets the numbers in one load.
struct alignas(16) Penalties {
  float repetition, inverse, presence, frequency;

  // `drafted` is how often the token is on the path.
  SPECDEC_INLINE float apply(float logit, Seen seen, int drafted, Convention convention) const {
    const bool is_sglang = convention == Convention::kSglang;
    const int count = seen.count() + drafted;
    const float by_frequency = frequency * float(count), by_presence = count ? presence : 0.f;
    const float before = is_sglang ? logit - (by_frequency + by_presence) : logit;
    // vLLM multiplies by the reciprocal. One correction makes that the rounded quotient, or a NaN
    // if it has overflowed.
    const float product = before * inverse;
    const float quotient =
        fminf(fmaf(fmaf(-product, repetition, before), inverse, product), INFINITY);
    const float divided = convention == Convention::kVllm ? product : quotient;
    const float repeated = before > 0.f ? divided : before * repetition;
    const float after = (count != 0) | (seen.in_prompt() & !is_sglang) ? repeated : before;
    return is_sglang ? after : after - by_frequency - by_presence;
  }
};

// The edits of one request. A node's row also counts the drafts on the path to that node.
class Edits {
 public:
  Edits() = default;

  // `size` is the vocabulary's. A bad entry in the slot's tables makes `values` invalid, and the
  // other entries still apply. The caller loads `is_spoiled`, so that on a GPU that load overlaps
  // with those of the values.
  template <class Lanes>
  SPECDEC_INLINE static Edits read(const EditTables& tables, int64_t slot, Convention convention,
                                   int size, const Node* nodes, bool is_chain, bool is_spoiled,
                                   SettingValues& values) {
    Edits e{};
    e.nodes_ = nodes, e.is_chain_ = is_chain, e.convention_ = convention;
    const float repetition = values.real[kRepetitionPenalty],
                presence = values.real[kPresencePenalty],
                frequency = values.real[kFrequencyPenalty];
    e.penalties_ = {repetition, exact_reciprocal(repetition), presence, frequency};
    e.min_tokens_ =
        int(greater<int64_t>(lesser<int64_t>(values.integer[kMinTokens], kMaxNodes), 0));
    const bool is_penalised = (repetition != 1.f) | (presence != 0.f) | (frequency != 0.f);
    if (is_penalised) e.history_ = tables.history.of_slot(slot);
    values.are_valid &= !(is_penalised & is_spoiled);
    e.stops_ = {tables.stops.ids.of_row(slot), e.min_tokens_ > 0 ? tables.stops.count : 0};
    e.biased_.ids = tables.biased.ids.of_row(slot), e.biases_ = tables.biases.of_row(slot);
    const int end = Lanes::largest(tables.biased.count, [&](int i) {
      const int64_t token = e.biased_.ids.get(0, i);
      const bool is_valid = (uint64_t(token) < uint64_t(size)) & (e.bias(i) == e.bias(i));
      return token == -1 ? 0 : is_valid ? i + 1 : INT32_MAX;
    });
    values.are_valid &= end != INT32_MAX;
    e.biased_.count = lesser(end, tables.biased.count);
    e.has_lists_ = e.biased_.count || e.stops_.count;
    e.any_ = e.history_.tiles || e.has_lists_;
    return e;
  }

  SPECDEC_INLINE bool any() const { return any_; }
  SPECDEC_INLINE const History& history() const { return history_; }

  // Edits one token's logit. `seen` is its entry in the history.
  SPECDEC_INLINE float apply(int node, int token, Seen seen, float logit) const {
    const auto penalise = [&] { logit = penalised(logit, seen, on_path(node, token).count); };
    if (token < 0) return logit;
    if (!SPECDEC_RARELY(has_lists_)) return penalise(), logit;
    in_order([&] { each_place_of(token, biased_, [&](int i) { add_bias(i, logit); }); }, penalise);
    if (is_too_short(node)) each_place_of(token, stops_, [&](int) { logit = -INFINITY; });
    return logit;
  }

  // Edits a whole tile, with the same results. `logits[place]` is a reference to a float, and
  // `each_seen(action)` shares the tile's entries in the history out among the lanes.
  template <class Lanes, class Logits, class EachSeen>
  SPECDEC_INLINE void apply(int node, int tile, Logits logits, EachSeen each_seen) const {
    const Penalties penalties = penalties_;
    const Convention convention = convention_;
    bool has_drafts = false;
    Lanes::each(node, [&](int i) { has_drafts |= place_in(tile, nodes_[i + 1].token) != kNone; });
    if (!SPECDEC_RARELY(Lanes::any(has_drafts | has_lists_))) {
      return each_seen([&](Seen seen) {
        logits[seen.place()] = penalties.apply(logits[seen.place()], seen, 0, convention);
      });
    }
    const auto each_listed = [&](const TokenLists& list, auto action) {
      const auto place = [&](int i) { return place_in(tile, list.ids.get(0, i)); };
      Lanes::each_in_order(list.count, place, action);
    };
    in_order([&] { each_listed(biased_, [&](int i, int place) { add_bias(i, logits[place]); }); },
             [&] { penalise<Lanes>(node, tile, logits, each_seen); });
    if (is_too_short(node)) each_listed(stops_, [&](int, int place) { logits[place] = -INFINITY; });
  }

 private:
  // The nodes of a path that hold one token.
  struct Holders {
    int count, deepest;
  };

  template <class Bias, class Penalise>
  SPECDEC_INLINE void in_order(Bias add_biases, Penalise penalise) const {
    SPECDEC_NO_UNROLL
    for (int turn = 0; turn < 2; ++turn) {
      if (turn == (convention_ == Convention::kSglang)) {
        add_biases();
      } else if (history_.tiles) {
        penalise();
      }
    }
  }

  SPECDEC_INLINE float penalised(float logit, Seen seen, int drafted) const {
    return penalties_.apply(logit, seen, drafted, convention_);
  }

  template <class Lanes, class Logits, class EachSeen>
  SPECDEC_INLINE void penalise(int node, int tile, Logits logits, EachSeen each_seen) const {
    // If several nodes on the path hold the same token, the deepest applies the edit for all of
    // them.
    const auto next_draft = [&](int after) {
      return Lanes::first(after + 1, node + 1, [&](int n) {
        const int token = nodes_[n].token;
        return place_in(tile, token) != kNone && on_path(node, token).deepest == n;
      });
    };
    int draft = next_draft(0);
    each_seen([&](Seen seen) {
      const int drafted = draft == kNone ? 0 : on_path(node, tile * kTileSize + seen.place()).count;
      logits[seen.place()] = penalised(logits[seen.place()], seen, drafted);
    });
    for (; draft != kNone; draft = next_draft(draft)) {
      const int token = nodes_[draft].token, place = place_in(tile, token);
      bool is_edited = false;
      each_seen([&](Seen seen) { is_edited |= seen.place() == place; });
      if (!Lanes::any(is_edited))
        Lanes::store(logits[place], penalised(logits[place], {0}, on_path(node, token).count));
    }
  }

  SPECDEC_INLINE int parent_of(int node) const {
    return is_chain_ ? node - 1 : nodes_[node].parent;
  }

  SPECDEC_INLINE Holders on_path(int node, int token) const {
    Holders holders{0, kNone};
    SPECDEC_NO_UNROLL
    for (; node > 0; node = parent_of(node)) {
      if (nodes_[node].token == token && holders.count++ == 0) holders.deepest = node;
    }
    return holders;
  }

  // Whether the token that follows this node would end the text too early, if it were a stop token.
  SPECDEC_INLINE bool is_too_short(int node) const {
    int missing = min_tokens_;
    SPECDEC_NO_UNROLL
    for (; node > 0 && missing > 0; node = parent_of(node)) --missing;
    return missing > 0;
  }

  template <class Action>
  SPECDEC_INLINE static void each_place_of(int token, const TokenLists& list, Action action) {
    SPECDEC_NO_UNROLL
    for (int i = 0; i < list.count; ++i) {
      if (list.ids.get(0, i) == token) action(i);
    }
  }

  SPECDEC_INLINE static int place_in(int tile, int64_t token) {
    const uint64_t place = uint64_t(token) - uint64_t(tile * kTileSize);
    return place < kTileSize ? int(place) : kNone;
  }

  SPECDEC_INLINE float bias(int i) const { return biases_.at(0, i).load().real(); }

  // A ban outweighs a logit of +inf, and a bias that is a NaN bans its token. A logit that is a NaN
  // stays one.
  SPECDEC_INLINE void add_bias(int i, float& logit) const {
    const float sum = logit + bias(i);
    logit = (sum == sum) | (logit != logit) ? sum : -INFINITY;
  }

  Penalties penalties_;
  const Node* nodes_;
  History history_;
  TokenLists biased_, stops_;
  Ids biases_;
  int min_tokens_;
  Convention convention_;
  bool is_chain_, has_lists_, any_;
};

}  // namespace specdec
