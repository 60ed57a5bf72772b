// Verifies a batch in one launch.
//
// One team of blocks walks each request, and opens only the nodes that it reaches. When the batch
// is too small to keep memory busy, scout teams open the first nodes at the same time as the walker
// opens the root, and post what they find.

#include "cuda/leader.cuh"
#include "cuda/mailbox.cuh"
#include "cuda/reader.cuh"
#include "cuda/workspace.h"
#include "rules/verifier.h"

namespace specdec {
namespace cuda {

// The `Values` of rules/request.h, when each lane holds one setting.
struct LaneValues {
  float own_real;
  int64_t own_integer;

  SPECDEC_INLINE float real(SettingName name) const {
    return __shfl_sync(kAllLanes, own_real, name);
  }
  SPECDEC_INLINE int64_t integer(SettingName name) const {
    return __shfl_sync(kAllLanes, own_integer, name);
  }
};

template <bool kWithQ>
__global__ void __maxnreg__(64) verify_kernel(const __grid_constant__ VerifyArgs args,
                                              Packing packing, int scouts, Mailbox* mailboxes) {
  __shared__ Desk desk;
  extern __shared__ Node nodes[];
  const Team team;
  desk.exchange.open(team);
  // A walker comes after its scouts in the grid, so it waits only for blocks that have started.
  const uint32_t index = team.index / (scouts + 1);
  const int role = team.index - index * (scouts + 1), home = role < scouts ? role + 1 : 0;
  const int warp = warp_id();
  const char* home_row = args.target.at(index, home).data;
  desk.exchange.await_team(team);

  if (warp > 0) {
    const auto serve = [&](auto tile) {
      Reader<decltype(tile), kWithQ> reader(desk, team, warp, args.target.first, args.draft.first);
      wait_for_inputs(low_bits(home_row));
      let_next_kernel_start();
      if (args.cu_rows.data) {
        const Span span = span_of(args, index);
        home_row = home < span.rows ? home_row + span.first_row * args.target.row_stride : nullptr;
      }
      reader.serve(home_row);
    };
    if (packing == Packing::kBFloat16) return serve(PackedTile<Dtype::kBFloat16>());
    if (packing == Packing::kFloat16) return serve(PackedTile<Dtype::kFloat16>());
    return serve(AnyTile<>());
  }

  // Each lane fetches one setting and one node, ahead of the readers' flood of loads.
  const Cell setting_cell = args.settings[min(lane_id(), kSettingCount - 1)].at(index);
  const NodeCells node_cells(args, index, lane_id());
  wait_for_inputs(low_bits(setting_cell.address) | low_bits(node_cells.token.address));
  const Number setting = setting_cell.load(), token = node_cells.token.load();
  let_next_kernel_start();
  const Span span = span_of(args, index);
  if (lane_id() < args.nodes) fill_node(args, lane_id(), token, nodes[lane_id()]);
  WarpLanes::each(args.nodes - kLanes,
                  [&](int n) { read_node(args, index, kLanes + n, nodes[kLanes + n]); });
  const Request request(args, index, span, LaneValues{setting.real(), setting.integer()});
  Leader<kWithQ> leader(desk, team, scouts == 0);
  Verifier<Leader<kWithQ>> verifier(args, request, leader, nodes,
                                    reinterpret_cast<int*>(nodes + args.nodes));
  // Each block of a scout posts to the block of the same rank in the walker.
  const auto mailbox = [&](int scout) -> Mailbox& {
    return mailboxes[(index * scouts + scout) * team.size + team.rank];
  };
  auto walk = verifier.start();
  for (int node = home;; node = walk.node) {
    if (node == home || node > scouts) verifier.open(node);
    if (home > 0) {
      mailbox(role).post(nodes[home].opened);
      break;
    }
    if (node == 0) {
      WarpLanes::each(scouts, [&](int scout) { mailbox(scout).collect(nodes[scout + 1].opened); });
    }
    if (!walk.advance(verifier)) break;
  }
  if (home == 0 && team.rank == 0) verifier.write(walk);
  leader.dismiss_readers();
}

Packing packing_of(const VerifyArgs& args) {
  const auto of = [](const Rows& rows) {
    return packing_of(rows.first, rows.request_stride | rows.row_stride);
  };
  return !args.draft.first.data || of(args.draft) == of(args.target) ? of(args.target)
                                                                     : Packing::kNone;
}

Schedule choose_schedule(const VerifyArgs& args, const Capacity& capacity, Schedule s) {
  // Scouts read rows that the walk may never reach. That pays for about as many bytes as memory
  // could deliver while a walker waited on its rows one after another.
  constexpr int64_t kScoutBytesPerProcessor = 160 << 10;
  const Row &p = args.target.first, &q = args.draft.first;
  const int64_t node_bytes = int64_t(p.size) * p.width() + int64_t(q.size) * q.width();
  const int64_t affordable =
      capacity.processors * kScoutBytesPerProcessor / (args.requests * node_bytes);
  s.teams = std::clamp<int64_t>(s.teams ? s.teams : affordable, 1, args.nodes);

  // As many readers to a row as keeps every team resident, but enough for a quick step in any case:
  // the last requests of a batch walk alone.
  const int stripes = stripe_count(p.size);
  const int64_t room = capacity.processors * capacity.warps / (args.requests * s.teams);
  int readers = stripes;
  for (int halvings = 0; halvings < 2 && readers > room; ++halvings)
    readers = divide_up(readers, 2);
  if (!s.blocks) s.blocks = divide_up(readers, 4);
  s.blocks = std::min({s.blocks, capacity.team_blocks, stripes});
  if (!s.warps) s.warps = divide_up(readers, s.blocks);
  s.warps = std::min(s.warps, (readers > room ? capacity.warps / 2 : capacity.block_warps) - 1);

  constexpr int64_t kMailboxes = Workspaces::kBytes / sizeof(Mailbox);
  s.teams = std::min<int64_t>(s.teams, 1 + kMailboxes / (args.requests * s.blocks));
  return s;
}

}  // namespace cuda

void run(const VerifyArgs& args, const Launch& launch) {
  using namespace cuda;
  static Kernel fixed(verify_kernel<false>), sampled(verify_kernel<true>);
  auto& kernel = args.draft.first.data ? sampled : fixed;
  const OnDevice on_device(launch.device);
  const Capacity capacity = kernel.capacity(launch.device);
  const Schedule s = choose_schedule(args, capacity, launch.schedule);
  void* workspace = s.teams > 1
                        ? Workspaces::get(launch.device, static_cast<cudaStream_t>(launch.stream))
                        : nullptr;
  kernel.launch(launch, capacity, args.requests * s.teams, s.blocks, s.warps + 1,
                args.nodes * (sizeof(Node) + sizeof(int)), args, packing_of(args), s.teams - 1,
                static_cast<Mailbox*>(workspace));
}

}  // namespace specdec
