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

// As many readers to a row as keeps all teams resident. If even few do not, enough for a quick
// step, as the last requests of a batch walk alone. Extras mean more steps, so they always get that
// many.
inline Schedule choose_team(int64_t teams, int stripes, bool has_extras, const Capacity& capacity) {
  const auto team_of = [&](int tiles_each, int warps) {
    const int readers = divide_up(stripes, tiles_each);
    const int blocks = std::min<int>(divide_up(readers, warps), 16);
    return Schedule{blocks, int(divide_up(readers, blocks)), 0};
  };
  if (has_extras) {
    const int64_t room = capacity.processors * capacity.warps / teams;
    return team_of(stripes <= room ? 1 : stripes <= 2 * room ? 2 : 4, 8);
  }
  for (int tiles_each : {1, 2, 4, 8}) {
    for (int warps : {4, 8}) {
      const Schedule team = team_of(tiles_each, warps);
      // Not every group of processors is large enough for the largest clusters.
      const int processors = team.blocks > 8 ? capacity.processors * 7 / 8 : capacity.processors;
      if (teams * team.blocks <= processors * (capacity.warps / (team.warps + 1))) return team;
    }
  }
  return team_of(4, 4);
}

inline Schedule choose_schedule(const VerifyArgs& args, const Capacity& capacity, Schedule s) {
  // Scouts read rows that the walk may never reach. That pays for about as many bytes as memory
  // could deliver while a walker waited on its rows one after another.
  constexpr int64_t kScoutBytesPerProcessor = 160 << 10;
  const Row &p = args.target.first, &q = args.draft.first;
  const int64_t node_bytes = int64_t(p.size) * p.width() + int64_t(q.size) * q.width();
  const int64_t affordable =
      capacity.processors * kScoutBytesPerProcessor / (args.requests * node_bytes);
  // Most of a tree's nodes are off the path, so scouts for only some of them gain nothing.
  const bool futile = args.parents.data && affordable < args.nodes;
  s.teams = std::clamp<int64_t>(s.teams ? s.teams : futile ? 1 : affordable, 1, args.nodes);
  if (args.children) s.teams = args.nodes;

  const int stripes = stripe_count(args.token_limit);
  const Schedule team = choose_team(args.requests * s.teams, stripes, args.has_extras, capacity);
  // Extras mean more messages between the blocks, which scouts all send at once.
  const int wanted =
      s.blocks ? s.blocks : std::min(team.blocks, args.has_extras && s.teams > 1 ? 8 : 16);
  const int most = std::min(capacity.team_blocks, stripes);
  for (s.blocks = 1; s.blocks < wanted && 2 * s.blocks <= most;) s.blocks *= 2;
  if (!s.warps) s.warps = divide_up(std::min(team.blocks * team.warps, stripes), s.blocks);
  // One block's pauses are filled by another on the same processor, if there are that many.
  const bool crowded = args.requests * s.teams * s.blocks > capacity.processors;
  s.warps = std::min(s.warps, (crowded ? std::min(capacity.warps / 2 + 1, capacity.block_warps)
                                       : capacity.block_warps) -
                                  1);

  constexpr int64_t kMailboxes = Workspaces::kBytes / sizeof(Mailbox);
  if (!args.children)
    s.teams = std::min<int64_t>(s.teams, 1 + kMailboxes / (args.requests * s.blocks));
  return s;
}

template <int kFeatures>
void launch_verify(const VerifyArgs& args, const Launch& launch) {
  static Kernel kernel(verify_kernel<Traits<kFeatures>>);
  const OnDevice on_device(launch.device);
  const Capacity capacity = kernel.capacity(launch.device);
  const Schedule s = choose_schedule(args, capacity, launch.schedule);
  // While all teams decide at the same time, memory is idle. With more teams than fit, it is not.
  const bool looks_ahead =
      s.teams == 1 && args.requests * s.blocks * s.warps <= capacity.processors * capacity.warps;
  const auto stream = static_cast<cudaStream_t>(launch.stream);
  void* workspace =
      s.teams > 1 && !args.children ? Workspaces::get(launch.device, stream) : nullptr;
  kernel.launch(launch, capacity, args.requests * s.teams, s.blocks, s.warps + 1,
                Scratch::bytes(args), args, packing_of(args), looks_ahead, s.teams - 1,
                static_cast<Mailbox*>(workspace));
}

// The larger kernels are in translation units of their own, so that they compile side by side.
extern template void launch_verify<kUsesExtras>(const VerifyArgs&, const Launch&);
extern template void launch_verify<kUsesQ | kUsesExtras>(const VerifyArgs&, const Launch&);
extern template void launch_verify<kUsesTrees | kUsesQ | kUsesExtras>(const VerifyArgs&,
                                                                      const Launch&);

}  // namespace specdec::cuda
