// Starts and extends the slots of a history, as tasks (see cuda/runtime/for_each_item.cuh).
#pragma once

#include <variant>

#include "core/history.h"
#include "core/launch.h"
#include "core/views.h"
#include "rules/tree.h"

namespace specdec {

// Gives one slot to a new request. An item is a tile.
struct Start {
  // [2, V + 3]: how often each id from -2 to V is in the prompt, and in the output. The two ends
  // stand for all ids beyond them.
  const int32_t* counts;
  int vocabulary_size;
  int64_t output_length;
  History history;

  template <class Lanes>
  SPECDEC_INLINE void apply(int64_t tile) const {
    const int size = vocabulary_size;
    const int32_t *prompt = counts + 2, *output = prompt + size + 3;
    history.fill_tile<Lanes>(int(tile), size,
                             [&](int token) { return Seen::of(output[token], prompt[token] > 0); });
    if (tile > 0) return;
    const int overflowed =
        Lanes::first(0, output_length > Seen::kMostCount ? size : 0,
                     [&](int token) { return uint32_t(output[token]) > Seen::kMostCount; });
    const bool has_wild_ids = prompt[-2] | prompt[size] | output[-2] | output[size];
    Lanes::store(history.tiles->is_spoiled, uint32_t(has_wild_ids || overflowed != kNone));
  }
};

// An item is a row of `tokens`. Where rows share a slot, the first of them counts for all.
struct Extension {
  Ids tokens, slots;  // without `slots`, each row has the slot of its own number
  int rows, columns;
  int64_t slot_count;
  int vocabulary_size;
  History table;
  int32_t* status;

  template <class Lanes>
  SPECDEC_INLINE void apply(int64_t item) const {
    const int64_t slot = slots.data ? slots.get(item, 0) : item;
    if (uint64_t(slot) >= uint64_t(slot_count))
      return Lanes::each(1, [&](int) { status[item] = kBadLayout; });
    const auto next_row = [&](int from) {
      if (!slots.data) return from <= item ? int(item) : kNone;
      return Lanes::first(from, rows, [&](int row) { return slots.get(row, 0) == slot; });
    };
    if (next_row(0) != item) return;
    for (int row = int(item); row != kNone; row = next_row(row + 1))
      add<Lanes>(row, table.of_slot(slot));
  }

 private:
  template <class Lanes>
  SPECDEC_INLINE void add(int row, const History& history) const {
    const auto is_known = [&](int i) { return uint64_t(tokens.get(row, i)) < vocabulary_size; };
    const auto spoil = [&] { history.tiles->is_spoiled = 1, status[row] = kBadToken; };
    Lanes::each(1, [&](int) { status[row] = 0; });
    Lanes::each(columns, [&](int i) {
      if (!is_known(i) && tokens.get(row, i) != -1) spoil();
    });
    history.count_all<Lanes>(
        columns, vocabulary_size, [&](int i) { return tokens.get(row, i); }, spoil);
  }
};

using HistoryTask = std::variant<Start, Extension>;

void run(const HistoryTask& task, int64_t items, const Launch& launch);

}  // namespace specdec
