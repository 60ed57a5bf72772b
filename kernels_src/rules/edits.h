// What penalties, biases and a minimum length do to the target's logits.
//
// A backend edits each tile in float32 as it reads it, and the rules edit each single logit that
// they look up. So the passes and the rules see the row that an engine would have made in a float32
// copy, and need to know nothing else about edits.
#pragma once

#include "core/history.h"
#include "core/views.h"
#include "rules/drafts.h"
#include "rules/settings.h"
#include "rules/token_index.h"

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

  // The working memory of a request's `Edits`.
  SPECDEC_ANYWHERE size_t index_bytes(int nodes) const {
    return TokenIndex::bytes(nodes + biased.count + stops.count);
  }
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

// The working memory in which a tile is edited.
struct alignas(16) EditRoom {
  float logits[kTileSize];
  uint8_t counts[kTileSize];
};

// The edits of one request. A node's row also counts the drafts on the path to that node.
//
// One index holds all tokens that are edited apart from the history: the drafts from the last to
// the first, then the biased tokens, and then the stop tokens.
class Edits {
 public:
  Edits() = default;

  // `size` is the vocabulary's, and `memory` has the `index_bytes` of the tables. A bad entry in
  // the slot's tables makes `values` invalid, and the other entries still apply. The caller loads
  // `is_spoiled`, so that on a GPU that load overlaps with those of the values.
  template <class Lanes>
  SPECDEC_INLINE static Edits read(const EditTables& tables, int64_t slot, Convention convention,
                                   int size, const Drafts& drafts, bool is_spoiled,
                                   SettingValues& values, void* memory) {
    Edits e{};
    e.drafts_ = drafts, e.convention_ = convention;
    const float repetition = values.real[kRepetitionPenalty],
                presence = values.real[kPresencePenalty],
                frequency = values.real[kFrequencyPenalty];
    e.penalties_ = {repetition, exact_reciprocal(repetition), presence, frequency};
    e.min_tokens_ =
        int(greater<int64_t>(lesser<int64_t>(values.integer[kMinTokens], kMaxNodes), 0));
    const bool is_penalised = (repetition != 1.f) | (presence != 0.f) | (frequency != 0.f);
    if (is_penalised) e.history_ = tables.history.of_slot(slot);
    values.are_valid &= !(is_penalised & is_spoiled);

    const int stop_count = e.min_tokens_ > 0 ? tables.stops.count : 0;
    const int draft_count = e.history_.tiles ? drafts.count - 1 : 0;
    e.biases_ = tables.biases.of_row(slot);
    e.first_bias_ = 1 + draft_count, e.first_stop_ = e.first_bias_ + tables.biased.count;
    if (!Lanes::any(e.history_.tiles || tables.biased.count + stop_count > 0)) return e;

    e.index_ = TokenIndex::empty<Lanes>(e.first_stop_ + stop_count - 1, memory);
    const TokenLists biased{tables.biased.ids.of_row(slot), tables.biased.count};
    values.are_valid &=
        e.fill_index<Lanes>(biased, {tables.stops.ids.of_row(slot), stop_count}, size);
    e.any_ = e.history_.tiles || e.has_lists_;
    return e;
  }

  SPECDEC_INLINE bool any() const { return any_; }
  SPECDEC_INLINE const History& history() const { return history_; }

  // Edits one token's logit. `seen` is its entry in the history.
  SPECDEC_INLINE float apply(int node, int token, Seen seen, float logit) const {
    if (token < 0) return logit;
    const auto penalise = [&] {
      logit = penalties_.apply(logit, seen, drafts_.count_on_path(node, token), convention_);
    };
    if (!SPECDEC_RARELY(has_lists_)) return penalise(), logit;
    around_penalties(penalise, [&](bool is_after) {
      index_.each_of(token, [&](int number) {
        if (number >= first_bias_) apply_listed(node, number, is_after, logit);
      });
    });
    return logit;
  }

  // Edits a whole tile, with the same results. `each_seen(action)` shares the tile's entries in the
  // history out among the lanes. `room` provides:
  //   [place]                       a reference to the logit
  //   count(place), clear_counts()  a reference to a byte of working memory, and zeros for all
  template <class Lanes, class Room, class EachSeen>
  SPECDEC_INLINE void apply(int node, int tile, Room room, EachSeen each_seen) const {
    if (!SPECDEC_RARELY(index_.may_have_some<Lanes>(tile))) {
      if (!history_.tiles) return;
      const Penalties penalties = penalties_;
      const Convention convention = convention_;
      return each_seen([&](Seen seen) {
        room[seen.place()] = penalties.apply(room[seen.place()], seen, 0, convention);
      });
    }
    // The drafts on the path are counted first. Whoever penalises a token then takes its count.
    constexpr int kMostCounted = UINT8_MAX;
    const auto penalise = [&](int place, Seen seen) {
      int drafted = room.count(place);
      if (SPECDEC_RARELY(drafted == kMostCounted))
        drafted = drafts_.count_on_path(node, tile * kTileSize + place);
      room[place] = penalties_.apply(room[place], seen, drafted, convention_);
      room.count(place) = 0;
    };
    if (history_.tiles) room.clear_counts();
    int ancestor = node;
    const auto count_draft = [&](int place, int draft) {
      ancestor = drafts_.climb(draft > ancestor ? node : ancestor, draft);
      if (ancestor == draft) room.count(place) = lesser(room.count(place) + 1, kMostCounted);
    };
    const auto edit_entries = [&](bool is_after) {
      index_.each_in<Lanes>(tile, [&](int number, int place) {
        if (number >= first_bias_) return apply_listed(node, number, is_after, room[place]);
        if (!is_after) return count_draft(place, node_of(number));
        if (room.count(place)) penalise(place, {0});
      });
    };
    around_penalties([&] { each_seen([&](Seen seen) { penalise(seen.place(), seen); }); },
                     edit_entries);
  }

 private:
  static_assert(kMaxNodes + kMaxBiases + kMaxStopTokens <= TokenIndex::kMostEntries);

  // Returns whether all biases are valid. One loop serves the three lists, so that a kernel holds
  // its code once.
  template <class Lanes>
  SPECDEC_INLINE bool fill_index(const TokenLists& biased, const TokenLists& stops, int size) {
    struct Stored {
      Number id, bias;
    };
    enum { kDrafts, kBiases, kStops };
    enum { kHasLists = 1, kIsBad = 2 };  // A lane that has the second also has the first.
    int found = 0;
    SPECDEC_NO_UNROLL
    for (int kind = kStops, end = first_stop_ + stops.count; kind >= kDrafts; --kind) {
      const Ids ids = kind == kStops    ? stops.ids
                      : kind == kBiases ? biased.ids
                                        : drafts_.from_the_last();
      const Ids biases = kind == kBiases ? biases_ : Ids{};
      const int first = kind == kStops ? first_stop_ : kind == kBiases ? first_bias_ : 1;
      const int count = Lanes::most(end - first);
      end = first;
      if (count == 0) continue;
      if (kind != kDrafts) ids.prefetch<Lanes>(count);
      if (kind == kBiases) biases.prefetch<Lanes>(count);
      const auto load = [&](int i) { return Stored{ids.at(0, i).load(), biases.at(0, i).load()}; };
      index_.prepend<Lanes>(first, count, load, [&](const Stored& stored) {
        const int64_t token = stored.id.integer();
        const float bias = stored.bias.real();
        const bool is_bad = (uint64_t(token) >= uint64_t(size)) | (bias != bias);
        if (kind != kDrafts && token != -1)
          found |= kHasLists | (kind == kBiases && is_bad) * kIsBad;
        return token;
      });
    }
    found = Lanes::most(found);
    has_lists_ = found & kHasLists;
    return !(found & kIsBad);
  }

  // A loop, so that a kernel holds the code for the entries once.
  template <class Penalise, class EditEntries>
  SPECDEC_INLINE void around_penalties(Penalise penalise, EditEntries edit_entries) const {
    SPECDEC_NO_UNROLL
    for (int turn = 0; turn < 2; ++turn) {
      if (turn == 1 && history_.tiles) penalise();
      edit_entries(turn == 1);
    }
  }

  SPECDEC_INLINE int node_of(int number) const { return first_bias_ - number; }

  // Applies a bias or the ban of a stop token, if it belongs on this side of the penalties.
  SPECDEC_INLINE void apply_listed(int node, int number, bool is_after, float& logit) const {
    if (number >= first_stop_) {
      if (is_after && drafts_.is_shallower(node, min_tokens_)) logit = -INFINITY;
    } else if (is_after == (convention_ == Convention::kSglang)) {
      // A ban outweighs a logit of +inf, and a bias that is a NaN bans its token. A logit that is a
      // NaN stays one.
      const float sum = logit + bias(number - first_bias_);
      logit = (sum == sum) | (logit != logit) ? sum : -INFINITY;
    }
  }

  SPECDEC_INLINE float bias(int i) const { return biases_.at(0, i).load().real(); }

  Penalties penalties_;
  Drafts drafts_;
  History history_;
  TokenIndex index_;
  int first_bias_, first_stop_;  // numbers in the index
  Ids biases_;
  int min_tokens_;
  Convention convention_;
  bool has_lists_, any_;
};

}  // namespace specdec
