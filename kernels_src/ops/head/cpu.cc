#include <algorithm>
#include <map>
#include <vector>

#include "core/narrow.h"
#include "cpu/block.h"
#include "cpu/for_each_item.h"
#include "cpu/threads.h"
#include "cpu/tile.h"
#include "ops/head/key.h"
#include "ops/head/rounding.h"
#include "ops/head/spread.h"

namespace specdec::head {
namespace {

using Rounding = cpu::Block<kRoundingThreads>;

// Both factors are 16 bits wide, which every processor's vectors can multiply and add.
SPECDEC_VECTORISED void unpack(const uint8_t* __restrict first, int spans,
                               int16_t* __restrict levels) {
  for (int span = 0; span < spans;
       ++span, first += kTileTokens * kSpanBytes, levels += kSpanColumns) {
#pragma GCC unroll 4
    for (int field = 0; field < 4; ++field) {
      for (int b = 0; b < kSpanBytes; ++b) {
        const int16_t top = int16_t(first[b] << 8 + 2 * field);
        levels[field * kSpanBytes + b] = (top >> 8 & ~0x3f) | kLevel;
      }
    }
  }
}

SPECDEC_VECTORISED uint16_t score(const int16_t* levels, const int16_t* state, int columns,
                                  const Terms& of_token, const Terms& of_state) {
  int product = 0;
  for (int c = 0; c < columns; ++c) product += levels[c] * state[c];
  return to_bfloat16(score_of(product, of_token, of_state));
}

void screen_tile(const HeadArgs& args, int tile, const int16_t* states, int16_t* levels) {
  const Copy& copy = args.copy;
  for (int token = tile * kTileTokens; token < (tile + 1) * kTileTokens; ++token) {
    unpack(copy.span(token, 0), copy.columns / kSpanColumns, levels);
    for (int64_t row = 0; row < args.rows; ++row) {
      args.scores[row * copy.tiles * kTileTokens + token] = score(
          levels, states + row * copy.columns, copy.columns, copy.terms[token], args.terms[row]);
    }
  }
}

void write_lists(const Lists& out, int64_t row, std::vector<Key> rescored) {
  std::sort(rescored.begin(), rescored.end());
  rescored.resize(out.keep, Key::of_logit(-INFINITY, 0));
  for (int rank = 0; rank < out.keep; ++rank) put_entry(out, row, rank, rescored[rank]);
}

Key rescore(const HeadArgs& args, int64_t row, int token) {
  const Row weights = args.weights.rows.at(token, 0);
  float of_lanes[kLanes];
  for (int lane = 0; lane < kLanes; ++lane)
    of_lanes[lane] = product_of_lane(weights, args.widened + row * args.copy.columns, lane);
  const float product = cpu::butterfly_sum(of_lanes, kLanes);
  return Key::of_logit(args.weights.logit(product, args.weights.bias_of(token)), token);
}

void list_row(const HeadArgs& args, int64_t row) {
  const uint16_t* scores = args.scores + row * args.copy.tiles * kTileTokens;
  const int count = std::min(args.out.rescored, args.copy.size);
  std::vector<Key> keys(args.copy.size), rescored(count);
  for (int token = 0; token < args.copy.size; ++token)
    keys[token] = Key::of(Key::depths_of(scores[token]) & 0xffff, token);
  std::partial_sort(keys.begin(), keys.begin() + count, keys.end());
  for (int i = 0; i < count; ++i) rescored[i] = rescore(args, row, keys[i].token());
  if (!args.findings) return write_lists(args.out, row, rescored);
  for (int i = 0; i < args.out.rescored; ++i) {
    args.findings[row * args.out.rescored + i] =
        i < count ? finding_of(args.out, keys[i], rescored[i]) : Finding{-1};
  }
}

// Calls `action(item, room)`, where each thread has room for one padded row.
template <class T, class Action>
void for_each(int64_t items, int64_t cost, const Copy& copy, const Launch& launch, Action action) {
  cpu::share_out(items, cost, launch, [&] {
    return [&, room = std::vector<T>(std::is_same_v<T, Run> ? copy.runs() : copy.columns)](
               int64_t item) mutable { action(item, room.data()); };
  });
}

}  // namespace

void run(const PackArgs& args, const Launch& launch) {
  const Copy& copy = args.copy;
  for_each<Run>(copy.tiles * kTileTokens, copy.columns, copy, launch,
                [&](int token, Run* runs) { pack_token<Rounding>(args, token, runs); });
}

void run(HeadArgs args, const Launch& launch) {
  const Copy& copy = args.copy;
  args.slab = 1;
  for_each<Run>(args.rows, copy.columns, copy, launch,
                [&](int64_t row, Run* runs) { round_state<Rounding>(args, row, runs); });
  const std::vector<int16_t> states(args.rounded, args.rounded + args.rows * copy.columns);
  for_each<int16_t>(
      copy.tiles, args.rows * copy.columns, copy, launch,
      [&](int tile, int16_t* levels) { screen_tile(args, tile, states.data(), levels); });
  cpu::share_out(args.rows, int64_t(args.out.rescored) * copy.columns, launch,
                 [&] { return [&](int64_t row) { list_row(args, row); }; });
}

void run(const Spread& task, int64_t items, const Launch&) { cpu::for_each_item(task, items); }

void run(const MergeArgs& args, const Launch&) {
  for (int64_t row = 0; row < args.rows; ++row) {
    std::map<Key, Key> found;  // the key of each logit, by that of its score
    for (int i = 0; i < args.ranks * args.out.rescored; ++i) {
      if (const Finding own = args.finding(row, i); own.token >= 0)
        found[Key::of(own.depth, own.token)] = Key::of_logit(own.logit, own.token);
    }
    std::vector<Key> rescored;
    for (const auto& [score, logit] : found) {
      if (int(rescored.size()) < args.out.rescored) rescored.push_back(logit);
    }
    write_lists(args.out, row, rescored);
  }
}

}  // namespace specdec::head
