// Lays a verification out on the GPU. Results never depend on these choices.
#pragma once

#include <algorithm>
#include <optional>

#include "cuda/runtime/capacity.h"
#include "ops/verify/args.h"
#include "ops/verify/plan.h"
#include "ops/verify/variant.h"

namespace specdec::cuda {

// On a chain, the block rule has to open every node.
inline bool opens_every_node(const VerifyArgs& args) {
  return args.has_q() && args.rule == Rule::kBlock && !args.parents.data;
}

// The size of the window in crew.cuh. A window that is too small leaves memory idle, and one that
// is too large reads rows that the walk never comes to. Where one row of each request keeps memory
// busy, there is nothing to gain from reading several ahead. Otherwise a batch that is not much
// larger than that is read at once. Few of a tree's nodes lie on the walk, so its window is
// smaller.
inline int choose_teams(const VerifyArgs& args, const Capacity& capacity, const Schedule& forced) {
  // For each processor.
  constexpr int kBusyKiB = 88, kWholeBatchKiB = 300, kChainWindowKiB = 240, kTreeWindowKiB = 32;
  if (args.children) return args.nodes;
  if (args.requests * args.nodes > kMailboxes) return 1;
  const int most = std::min(args.nodes, kMaxCrew);
  if (forced.teams) return std::min(forced.teams, most);
  const Row& row = args.target.first;
  const auto rows_within = [&](int64_t kib) {
    return kib * 1024 * capacity.processors / args.requests / row.size / row.width();
  };
  const auto nodes_within = [&](int64_t kib) -> int {
    return std::clamp<int64_t>(rows_within(kib), 1, most);
  };
  if (args.parents.data) return nodes_within(kTreeWindowKiB);
  const bool has_only_two_rows = args.nodes <= 2 && !args.draft.first.data;
  if (rows_within(kBusyKiB) == 0 && !has_only_two_rows) return 1;
  if (nodes_within(kWholeBatchKiB) == most) return most;
  if (opens_every_node(args)) return 1;
  const int windows = divide_up(args.nodes, nodes_within(kChainWindowKiB));
  return divide_up(args.nodes, windows);
}

// Some of these crews end after their first window, and the others then need more readers.
inline bool walks_in_windows(const VerifyArgs& args, int teams) {
  return teams > 1 && teams < args.nodes && !args.parents.data;
}

// A log-probability needs a sum in the stripes' order, which only a whole team has.
inline bool may_split_argmax(const VerifyArgs& args, const Schedule& s) {
  return s.teams == args.nodes && !args.wants_logprobs &&
         args.requests * args.nodes * s.blocks <= kMailboxes;
}

// How far to crowd the device before each reader gets more stripes, and how many it may get.
struct Crowding {
  int percent;  // of the teams have to be resident at once
  int most_stripes;
};

inline Crowding choose_crowding(const VerifyArgs& args, int teams, bool filters, bool block) {
  // With nothing to do but read, fewer warps keep memory as busy on wider logits.
  if (args.nodes == 1 && !filters) return {50 * args.target.first.width(), 16};
  if (args.nodes == 1) return {100, 8};
  // After the first window, the block rule has several residuals to sum in turn.
  if (teams > 1) return {walks_in_windows(args, teams) ? 50 : 100, block ? 2 : 8};
  // Walks that end early make room for others, and the last ones of a batch go on alone, so each
  // needs enough readers for a quick step. But with good drafts or the block rule few end early,
  // and a second wave then takes as long as the first.
  return {!filters ? 95 : block ? 100 : 70, 4};
}

// As many readers to a row as fit, in blocks of at least `fewest_warps` readers.
inline Schedule choose_team(int64_t teams, Crowding crowding, int stripes, int fewest_warps,
                            const Capacity& capacity) {
  const auto team_of = [&](int stripes_each, int warps) {
    const int readers = divide_up(stripes, stripes_each);
    int blocks = 1;
    while (blocks * warps < readers && 2 * blocks <= capacity.team_blocks) blocks *= 2;
    // One block's pauses are filled by another on the same processor, if there are that many.
    const bool crowded = teams * blocks > capacity.processors;
    const int most =
        crowded ? std::min(capacity.warps / 2, capacity.block_warps) : capacity.block_warps;
    return Schedule{blocks, std::min<int>(divide_up(readers, blocks), most - 1), 0};
  };
  const int64_t at_once = teams * crowding.percent / 100;
  // Larger blocks make smaller clusters, which reach more processors. That is worth it only to
  // avoid a second wave, and only if two of them fit on a processor with all their readers.
  const int largest = 2 * (16 + 1) <= capacity.warps ? 16 : 8;
  for (int stripes_each = 1; stripes_each <= crowding.most_stripes; stripes_each *= 2) {
    const int most_warps = stripes_each == crowding.most_stripes ? largest : 8;
    for (int warps = fewest_warps; warps <= most_warps; warps *= 2) {
      const Schedule team = team_of(stripes_each, warps);
      if (at_once <= capacity.resident_teams(team.blocks, team.warps + 1)) return team;
    }
  }
  // They go in waves. A block gets about 16 stripes, however many each of its readers has.
  const int stripes_each = std::min(crowding.most_stripes, 4);
  return team_of(stripes_each, std::max(fewest_warps, 16 / stripes_each));
}

// A crew's teams start and finish together. They are quickest in large blocks that have a processor
// each, if those cover nearly all of the device, or give every stripe a reader.
inline std::optional<Schedule> choose_large_blocks(int64_t teams, int stripes,
                                                   const Capacity& capacity) {
  constexpr int kWarps = 16;
  if (capacity.block_warps <= kWarps || stripes <= 4 * kWarps) return std::nullopt;
  for (int blocks = std::min(kStripes / kWarps, capacity.team_blocks); blocks > 0; blocks /= 2) {
    const int64_t all = teams * blocks;
    const bool fits =
        blocks * kWarps >= stripes
            ? all <= capacity.processors && teams <= capacity.resident_teams(blocks, kWarps + 1)
            : teams <= capacity.resident_teams(blocks, capacity.warps) &&
                  10 * all >= 9 * capacity.processors;
    if (fits) return Schedule{blocks, kWarps};
  }
  return std::nullopt;
}

// With edits, each reader has an `EditRoom` from here on in its block's dynamic shared memory.
inline int staging_offset(const VerifyArgs& args) {
  return divide_up(Scratch::bytes(args), alignof(EditRoom)) * alignof(EditRoom);
}

// The most readers of a block, if this many blocks are to share a processor. It may be negative.
inline int readers_among(int blocks, const VerifyArgs& args, const Capacity& capacity) {
  const int readers = std::min(capacity.warps / blocks, capacity.block_warps) - 1;
  const int room = capacity.shared_bytes_among(blocks) - staging_offset(args);
  return args.has_edits ? std::min(readers, room / int(sizeof(EditRoom))) : readers;
}

// The most blocks, up to `wanted`, that can share a processor and still have a few readers each.
inline int blocks_with_room(int wanted, const VerifyArgs& args, const Capacity& capacity) {
  constexpr int kFewestReaders = 3;
  while (wanted > 1 && readers_among(wanted, args, capacity) < kFewestReaders) --wanted;
  return wanted;
}

// Where a leader has much to do between passes, teams that go in waves leave memory idle. So all
// are made resident, up to a point, and divide the processors' warps among them.
inline Schedule choose_resident(const VerifyArgs& args, int64_t teams, int stripes,
                                const Capacity& capacity) {
  const int most_blocks_each = blocks_with_room(4, args, capacity);  // on a processor
  const auto readers_for = [&](int blocks_each) {
    return std::max(readers_among(blocks_each, args, capacity), 1);
  };
  Schedule best{1, std::min(readers_for(most_blocks_each), stripes)};
  for (int bits = 0; 1 << bits <= capacity.team_blocks; ++bits) {
    const int blocks = 1 << bits;
    const int64_t blocks_each = divide_up(teams * blocks, std::max(capacity.reachable[bits], 1));
    if (blocks_each > most_blocks_each) break;
    const int warps = std::min<int>(readers_for(blocks_each), divide_up(stripes, blocks));
    if (divide_up(stripes, blocks * warps) < divide_up(stripes, best.blocks * best.warps) ||
        bits == 0)
      best = {blocks, warps};
  }
  return best;
}

// Histograms need a power of two of blocks, and every block needs a stripe to keep it in step.
inline Schedule as_forced(Schedule s, int stripes, const Capacity& capacity,
                          const Schedule& forced) {
  const int wanted =
      std::min({forced.blocks ? forced.blocks : s.blocks, capacity.team_blocks, stripes});
  for (s.blocks = 1; 2 * s.blocks <= wanted;) s.blocks *= 2;
  if (forced.warps) s.warps = std::min(forced.warps, capacity.block_warps - 1);
  return s;
}

inline Schedule choose_schedule(const VerifyArgs& args, const Capacity& capacity, int teams,
                                Schedule forced) {
  const bool filters = args.has_filters;
  const int stripes = stripe_count(args.longest_row());
  const Crowding crowding = choose_crowding(args, teams, filters, opens_every_node(args));
  // Filters and crews that leap give the leaders more to do, so then there are fewer of those.
  const int fewest_warps = filters || (teams > 1 && !opens_every_node(args)) ? 8 : 4;
  Schedule s = choose_team(args.requests * teams, crowding, stripes, fewest_warps, capacity);
  // The largest clusters leave some processors out, which a batch that keeps memory busy needs.
  if (teams == 1 && args.nodes > 1 && s.blocks > 8 && s.warps <= 4) s = {8, 2 * s.warps};
  if (teams > 1 && !walks_in_windows(args, teams) && !args.draft.first.data)
    s = choose_large_blocks(args.requests * teams, stripes, capacity).value_or(s);
  if (features_of(args) & (kUsesEdits | kSparseDrafts))
    s = choose_resident(args, args.requests * teams, stripes, capacity);
  s.teams = teams;
  return as_forced(s, stripes, capacity, forced);
}

}  // namespace specdec::cuda
