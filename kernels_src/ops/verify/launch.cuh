// Lays a verification out on the GPU, and launches it.
#pragma once

#include <cmath>

#include "ops/verify/kernel.cuh"

namespace specdec::cuda {

inline Packing packing_of(const VerifyArgs& args) {
  const Rows &p = args.target, &q = args.draft.first.data ? args.draft : p;
  const bool ragged = is_ragged(p.first, p.request_stride | p.row_stride) ||
                      is_ragged(q.first, q.request_stride | q.row_stride);
  const Packing packing = packing_of(p.first, ragged);
  return packing_of(q.first, ragged) == packing && !args.vocabulary_map.data ? packing
                                                                             : Packing::kNone;
}

// Scouts read rows that the walk may never reach. That pays for about as many bytes as memory could
// deliver while a walker waited on its rows one after another, and filters make it wait longer.
// It is all the nodes or none, as a walker that outran its scouts would pay both prices.
inline int choose_teams(const VerifyArgs& args, const Capacity& capacity, bool filters,
                        bool block) {
  // The deepest walk of a batch takes from about five steps to a chain's length. Not knowing how
  // good the drafts are, we err by the same factor either way.
  constexpr double kFewSteps = 5;
  const double steps = args.parents.data ? kFewSteps
                       : block           ? args.nodes
                                         : std::sqrt(kFewSteps * args.nodes);
  const int bytes_per_step = (filters ? 64 : 44) << 10;  // for each processor
  const Row &p = args.target.first, &q = args.draft.first;
  const int64_t node_bytes = int64_t(p.size) * p.width() + int64_t(q.size) * q.width();
  const bool pays =
      args.requests * args.nodes * node_bytes <= steps * bytes_per_step * capacity.processors;
  return pays ? args.nodes : 1;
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
  // After its scouts, the block rule's walker has several residuals to sum in turn.
  if (teams > 1) return {100, block ? 2 : 8};
  // Walks that end early make room for others, and the last ones of a batch go on alone, so each
  // needs enough readers for a quick step. The block rule's do not end early.
  return {block ? 100 : filters ? 70 : 75, 4};
}

// As many readers to a row as fit. Filters give the leaders more to do, so then there are fewer of
// those.
inline Schedule choose_team(int64_t teams, Crowding crowding, int stripes, bool filters,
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
  const int fewest_warps = filters ? 8 : 4;
  const int64_t at_once = teams * crowding.percent / 100;
  for (int stripes_each = 1; stripes_each <= crowding.most_stripes; stripes_each *= 2) {
    for (int warps = fewest_warps; warps <= 8; warps *= 2) {
      const Schedule team = team_of(stripes_each, warps);
      if (at_once <= capacity.resident_teams(team.blocks, team.warps + 1)) return team;
    }
  }
  // They go in waves. A block gets about 16 stripes, however many each of its readers has.
  const int stripes_each = std::min(crowding.most_stripes, 4);
  return team_of(stripes_each, std::max(fewest_warps, 16 / stripes_each));
}

inline Schedule choose_schedule(const VerifyArgs& args, const Capacity& capacity, bool filters,
                                Schedule forced) {
  // On a chain, the block rule has to open every node.
  const bool block = args.draft.first.data && args.rule == Rule::kBlock && !args.parents.data;
  const int teams = args.children  ? args.nodes
                    : forced.teams ? std::min(forced.teams, args.nodes)
                                   : choose_teams(args, capacity, filters, block);
  const int stripes = stripe_count(args.token_limit);
  const Crowding crowding = choose_crowding(args, teams, filters, block);
  Schedule s = choose_team(args.requests * teams, crowding, stripes, filters, capacity);
  // Histograms need a power of two, and every block needs a stripe to keep it in step.
  const int wanted =
      std::min({forced.blocks ? forced.blocks : s.blocks, capacity.team_blocks, stripes});
  for (s.blocks = 1; 2 * s.blocks <= wanted;) s.blocks *= 2;
  if (forced.warps) s.warps = std::min(forced.warps, capacity.block_warps - 1);

  s.teams = args.children ? teams : std::min<int64_t>(teams, 1 + kMailboxes / args.requests);
  return s;
}

template <int kFeatures, class Args>
void launch_verify(const Args& args, const Launch& launch) {
  constexpr bool kFilters = Traits<kFeatures>::kFilters;
  static_assert(sizeof(SharedStorage<kFilters>) + Scratch::bytes(kMaxNodes, Rule::kBlock) <=
                kSharedBytes);
  static Kernel kernel(verify_kernel<Traits<kFeatures>, Args>);
  Stream stream(launch);
  const Capacity capacity = kernel.capacity(stream);
  const Schedule s = choose_schedule(args, capacity, kFilters, launch.schedule);
  const MailboxLease lease =
      lease_mailboxes(stream, args.requests, args.children ? 0 : s.teams - 1);
  const int teams = args.children ? s.teams : lease.scouts + 1;
  // While all teams decide at the same time, memory is idle. With more teams than fit, or with
  // filters to put them out of step, it is not.
  const bool looks_ahead =
      !kFilters && teams == 1 &&
      args.requests * s.blocks * s.warps <= capacity.processors * capacity.warps;
  kernel.launch(stream, capacity, args.requests * teams, s.blocks, s.warps + 1,
                Scratch::bytes(args), args, packing_of(args), looks_ahead, teams, lease);
}

}  // namespace specdec::cuda
