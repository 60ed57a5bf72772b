// Lays a verification out on the GPU, and launches it.
#pragma once

#include "cuda/verify.cuh"
#include "cuda/workspace.h"

namespace specdec::cuda {

inline Packing packing_of(const VerifyArgs& args) {
  const auto of = [](const Rows& rows) {
    return packing_of(rows.first, rows.request_stride | rows.row_stride);
  };
  const bool alike =
      !args.draft.first.data || (of(args.draft) == of(args.target) && !args.places.data);
  return alike ? of(args.target) : Packing::kNone;
}

// Scouts read rows that the walk may never reach. That pays for about as many bytes as memory could
// deliver while a walker waited on its rows one after another, and filters make it wait longer.
inline int choose_teams(const VerifyArgs& args, const Capacity& capacity, bool filters) {
  const int64_t bytes_per_processor = (filters ? 320 : 220) << 10;
  const Row &p = args.target.first, &q = args.draft.first;
  const int64_t node_bytes = int64_t(p.size) * p.width() + int64_t(q.size) * q.width();
  const int64_t affordable =
      capacity.processors * bytes_per_processor / (args.requests * node_bytes);
  // Too few gain nothing: some request of the batch walks on past them, and most of a tree's nodes
  // are off the path.
  const int fewest = args.parents.data ? args.nodes : std::min(args.nodes, 5);
  return affordable < fewest ? 1 : std::min<int64_t>(affordable, args.nodes);
}

// As many readers to a row as keeps all teams resident. Walkers soon make room for one another, so
// somewhat more of them will do, and in a batch too large for that they still get enough readers
// for a quick step, as its last requests walk alone. Filters give the leaders more to do, so then
// there are fewer of those.
inline Schedule choose_team(int64_t teams, bool walk_alone, int stripes, bool filters,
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
  const int64_t at_once = walk_alone ? teams * (filters ? 70 : 75) / 100 : teams;
  for (int stripes_each = 1; stripes_each <= (walk_alone ? 4 : 8); stripes_each *= 2) {
    for (int warps = fewest_warps; warps <= 8; warps *= 2) {
      const Schedule team = team_of(stripes_each, warps);
      if (at_once <= capacity.resident_teams(team.blocks, team.warps + 1)) return team;
    }
  }
  return team_of(4, fewest_warps);
}

inline Schedule choose_schedule(const VerifyArgs& args, const Capacity& capacity, bool filters,
                                Schedule forced) {
  const int teams = args.children  ? args.nodes
                    : forced.teams ? std::min(forced.teams, args.nodes)
                                   : choose_teams(args, capacity, filters);
  const int stripes = stripe_count(args.token_limit);
  Schedule s =
      choose_team(args.requests * teams, args.nodes > 1 && teams == 1, stripes, filters, capacity);
  // Histograms need a power of two, and every block needs a stripe to keep it in step.
  const int wanted =
      std::min({forced.blocks ? forced.blocks : s.blocks, capacity.team_blocks, stripes});
  for (s.blocks = 1; 2 * s.blocks <= wanted;) s.blocks *= 2;
  if (forced.warps) s.warps = std::min(forced.warps, capacity.block_warps - 1);

  constexpr int64_t kMailboxes = Workspaces::kBytes / sizeof(Mailbox);
  s.teams =
      args.children ? teams : std::min<int64_t>(teams, 1 + kMailboxes / (args.requests * s.blocks));
  return s;
}

template <int kFeatures>
void launch_verify(const VerifyArgs& args, const Launch& launch) {
  constexpr bool kFilters = Traits<kFeatures>::kFilters;
  static Kernel kernel(verify_kernel<Traits<kFeatures>>);
  const OnDevice on_device(launch.device);
  const Capacity capacity = kernel.capacity(launch.device);
  const Schedule s = choose_schedule(args, capacity, kFilters, launch.schedule);
  // While all teams decide at the same time, memory is idle. With more teams than fit, or with
  // filters to put them out of step, it is not.
  const bool looks_ahead =
      !kFilters && s.teams == 1 &&
      args.requests * s.blocks * s.warps <= capacity.processors * capacity.warps;
  const auto stream = static_cast<cudaStream_t>(launch.stream);
  void* workspace =
      s.teams > 1 && !args.children ? Workspaces::get(launch.device, stream) : nullptr;
  kernel.launch(launch, capacity, args.requests * s.teams, s.blocks, s.warps + 1,
                Scratch::bytes(args), args, packing_of(args), looks_ahead, s.teams - 1,
                static_cast<Mailbox*>(workspace));
}

// The larger kernels are in translation units of their own, so that they compile side by side.
extern template void launch_verify<kUsesFilters>(const VerifyArgs&, const Launch&);
extern template void launch_verify<kUsesQ | kUsesFilters>(const VerifyArgs&, const Launch&);
extern template void launch_verify<kUsesExtras>(const VerifyArgs&, const Launch&);
extern template void launch_verify<kUsesQ | kUsesExtras>(const VerifyArgs&, const Launch&);
extern template void launch_verify<kUsesTrees | kUsesQ | kUsesExtras>(const VerifyArgs&,
                                                                      const Launch&);

}  // namespace specdec::cuda
