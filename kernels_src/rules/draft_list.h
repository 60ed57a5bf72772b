// One node's sparse q, with the target's logits for the same tokens.
#pragma once

#include "rules/pass.h"

namespace specdec {

class DraftList {
 public:
  struct Entry {
    int token;  // kNone in a gap
    float q;    // not yet divided by the total
    float p_logit;
  };

  // Comes before a request's first use.
  template <class Lanes>
  SPECDEC_INLINE void forget() {
    Lanes::store(state_.node, int(kNone));
  }

  SPECDEC_INLINE bool is_of(int node) const { return state_.node == node; }

  // A bad list is read as an empty one. It is bad if it has no probability, a probability that is
  // negative or not finite, an id that is neither -1 nor in any vocabulary, or some id twice.
  template <class Lanes>
  SPECDEC_INLINE void read(int node, const TokenLists& ids, const Row& probs) {
    struct Stored {
      Number id;
      uint32_t bits;
    };
    bool is_bad = false;
    int own_end = 0;
    float own_total = 0.f;
    Lanes::each(kLanes, [&](int i) {
      SPECDEC_UNROLL
      for (uint32_t first = 0; first < kBuckets; first += kLanes) last_in_[first + i] = kNone;
    });
    Lanes::gather(
        ids.count, [&](int i) { return Stored{ids.ids.at(0, i).load(), probs.load(i)}; },
        [&](int i, const Stored& stored) {
          const int64_t id = stored.id.integer();
          const float q = probs.decode(stored.bits);
          const bool is_good = (uint64_t(id) < kMaxVocabulary) & (q >= 0.f) & (q < INFINITY);
          is_bad |= !is_good & (id != kNone);
          entries_[i].token = is_good ? int(id) : kNone, entries_[i].q = is_good ? q : 0.f;
          earlier_[i] = is_good ? Lanes::exchange(last_in_[uint32_t(id) % kBuckets], i) : kNone;
          own_end = is_good ? i + 1 : own_end, own_total += is_good ? q : 0.f;
        });
    const int end = Lanes::most(own_end);
    const float total = Lanes::total(own_total);
    Lanes::each(end, [&](int i) {
      SPECDEC_NO_UNROLL
      for (int other = earlier_[i]; other != kNone; other = earlier_[other])
        is_bad |= entries_[other].token == entries_[i].token;
    });
    is_bad = Lanes::any(is_bad) || !(total >= FLT_MIN && total <= 1 / FLT_MIN);
    Lanes::store(state_, {node, is_bad ? 0 : end, total, false});
  }

  // This is needed only once a draft has been rejected.
  template <class Lanes>
  SPECDEC_INLINE void read_p_logits(const ScaledRow& p) {
    if (state_.has_p_logits) return;
    Lanes::gather(
        count(), [&](int i) { return p.load(entries_[i].token); },
        [&](int i, uint32_t bits) { entries_[i].p_logit = p.decode(entries_[i].token, bits); });
    Lanes::store(state_.has_p_logits, true);
  }

  SPECDEC_INLINE int count() const { return state_.count; }
  SPECDEC_INLINE float total() const { return state_.total; }
  SPECDEC_INLINE const Entry& operator[](int i) const { return entries_[i]; }

  // A token that is not listed gets no probability, and kNone for its id.
  template <class Lanes>
  SPECDEC_INLINE Entry find(int token) const {
    const int i = Lanes::first(0, count(), [&](int i) { return entries_[i].token == token; });
    const Entry found = entries_[greater(i, 0)];
    return i == kNone ? Entry{kNone, 0.f, -INFINITY} : found;
  }

 private:
  static constexpr uint32_t kBuckets = 256;

  struct State {
    int node, count;
    float total;
    bool has_p_logits;
  };

  Entry entries_[kLongestList];
  State state_;

  // A hash table, in which each entry links to the one that came into its bucket before it.
  int last_in_[kBuckets];
  int16_t earlier_[kLongestList];
};

}  // namespace specdec
