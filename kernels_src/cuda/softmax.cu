// Softmax that reads a row once and writes it once: a team holds the row in its registers, a tile
// to a warp. Where a row has more tiles than the team has warps, the others are read again.

#include "cuda/any_tile.cuh"
#include "cuda/runtime.h"
#include "cuda/store.cuh"
#include "cuda/summary.cuh"
#include "cuda/team.cuh"

namespace specdec {
namespace cuda {

// Nothing is drawn here, so there can be more stripes, and longer rows stay in registers.
constexpr int kWideStripes = 2 * kStripes;

// Leaves the tile's weights, relative to its own maximum, in `values`.
template <class Tile>
SPECDEC_INLINE Summary weigh_into(float (&values)[kLaneSize], const Tile& tile, float scale,
                                  int index) {
  const float max = warp_max(tile.max());
  const int first = scale > 0.f ? 0 : first_token_at<kRun>(tile, max, index);
#pragma unroll
  for (int i = 0; i < kLaneSize; ++i) values[i] = partial_weight(tile[i], max, scale);
  return {max, sum_values<kLaneSize>([&](int i) { return values[i]; }), first};
}

SPECDEC_INLINE Summary fold_table(const Summary* table, int stripes, float scale) {
  if (stripes <= kLanes) return Table<kLanes>(table, stripes).whole(scale);
  if (stripes <= kStripes) return Table<kStripes>(table, stripes).whole(scale);
  return Table<kWideStripes>(table, stripes).whole(scale);
}

// A row is not written until all of it has been read. These keep memory busy in between.
struct Overlap {
  uint32_t rows_ahead;  // if not 0, a team starts the row that many further on towards the L2 cache
  uint32_t first_wave;  // these teams would start in step, and all stop to reduce at once
  float stagger;        // so each waits this many cycles longer than the one before
};

SPECDEC_INLINE void pause(uint32_t cycles) {
  for (const uint32_t start = clock(); uint32_t(clock()) - start < cycles;) {
  }
}

template <class Tile, bool kShifts>
__global__ void __maxnreg__(56)
    softmax_kernel(const __grid_constant__ SoftmaxArgs args, Overlap overlap) {
  __shared__ Exchange<kWideStripes> exchange;
  extern __shared__ float4 turntables[];
  const Team team;
  exchange.open(team);
  const int warp = warp_id(), tiles = tile_count(args.in.size), stripes = min(tiles, kWideStripes);
  const int stripe_step = team.size * (blockDim.x / kLanes);
  // Rows of one tile get a warp each, and not a block.
  const uint32_t index = stripes == 1 ? team.index * stripe_step + warp : team.index;
  const int first_stripe = stripes == 1 ? 0 : team.rank + team.size * warp;
  SoftmaxRow row(args, index);
  row.in.holds_probabilities = false;
  const Cell temperature_cell = args.temperature.at(row.temperature_at);
  const uint32_t later = index + overlap.rows_ahead;
  Row ahead = row.in;
  ahead.data = overlap.rows_ahead && later < args.rows ? SoftmaxRow(args, later).in.data : nullptr;
  exchange.await_team(team);
  wait_for_inputs(temperature_cell.address, row.in.data, row.out, ahead.data);
  let_next_kernel_start(args.releases_early);
  if (index >= args.rows) return;
  if (first_stripe >= stripes) return exchange.leave(team);
  const Number stored_temperature = temperature_cell.load();

  if (team.index < overlap.first_wave) pause(team.index * overlap.stagger);

  float values[kLaneSize], temperature, scale, held_max;
  int tile = first_stripe;
  Summary whole;
  for (Summary share{};;) {
    Tile logits;
    logits.load(row.in, tile);
    // After our own loads, which it would hold up. Rows of fp32 gain nothing from it.
    if ((Tile::kTwoFit || Tile::kAnyRow) && ahead.data) prefetch_tile(ahead, tile);
    const int stripe = tile % kWideStripes;
    const bool stripe_ends = tile + kWideStripes >= tiles;
    const int next = stripe_ends ? stripe + stripe_step : tile + kWideStripes;
    const bool last = stripe_ends && next >= stripes;
    temperature = stored_temperature.real();
    scale = scale_of(temperature);
    logits.settle(row.in, tile);
    const Summary part = weigh_into(values, logits, scale, tile);
    held_max = part.max;
    share = tile == stripe ? part : merge(share, part, scale);
    if (stripe_ends) whole = across_lanes(share, scale > 0.f, scale == 0.f);
    if (stripe_ends && stripes > 1) exchange.broadcast(team, 0, stripe, whole);
    if (last) break;
    tile = next;
  }
  if (stripes > 1) whole = fold_table(exchange.receive<Summary>(team, 0, stripes), stripes, scale);
  const bool valid = is_finite(whole.max) && is_valid_temperature(temperature);
  const float normaliser = valid ? reciprocal(whole.mass) : NAN;

  // Backwards, starting with the tile that is still in the registers.
  for (;;) {
    float factor = weight(held_max, whole.max, scale) * normaliser;
    if (scale == 0.f && valid) {
      factor = 1.f;
      const int distance = whole.index - token_at<kRun>(tile, lane_id(), 0);
#pragma unroll
      for (int i = 0; i < kLaneSize; ++i) values[i] = distance == token_at<kRun>(0, 0, i);
    }
    store_tile<kShifts>(values, factor, row.out, args.out_dtype, args.in.size, tile,
                        turntables + warp * kLanes);
    if (tile >= kWideStripes) {
      tile -= kWideStripes;
    } else if ((tile -= stripe_step) >= 0) {
      tile += (tiles - 1 - tile) / kWideStripes * kWideStripes;
    } else {
      return;
    }
    Tile logits;
    logits.load(row.in, tile);
    logits.settle(row.in, tile);
    held_max = weigh_into(values, logits, scale, tile).max;
  }
}

// A warp for each stripe, in small blocks, so that one block's loads overlap another's stores.
Schedule choose_schedule(const SoftmaxArgs& args, const Capacity& capacity, Schedule s) {
  const int stripes = std::min(tile_count(args.in.size), kWideStripes);
  if (stripes == 1) return {1, std::min(s.warps ? s.warps : 4, capacity.block_warps), 0};
  if (!s.blocks) {
    // If small blocks would crowd some processors, large ones may have one each.
    const int small = std::max(divide_up(stripes, 8), std::min<int64_t>(divide_up(stripes, 4), 8));
    const int large = std::min<int>(divide_up(stripes, 16), capacity.team_blocks);
    const bool crowded = 4 * args.rows * divide_up(stripes, 8) > 3 * capacity.processors;
    s.blocks =
        crowded && args.rows <= capacity.resident_teams(large, capacity.warps) ? large : small;
  }
  s.blocks = std::min({s.blocks, capacity.team_blocks, stripes});
  if (!s.warps) {
    s.warps = divide_up(stripes, s.blocks);
    if (args.rows * s.blocks > capacity.processors) s.warps = std::min(s.warps, capacity.warps / 2);
  }
  s.warps = std::min({s.warps, capacity.block_warps, stripes});
  return s;
}

Overlap choose_overlap(const SoftmaxArgs& args, int64_t teams, const Capacity& capacity,
                       const Schedule& s) {
  const int64_t wave = std::min(teams, capacity.resident_teams(s.blocks, s.warps));
  const int64_t rows = wave * args.rows / teams;
  // Memory gives a processor about 12 bytes a cycle. The wave's starts are spread over the time
  // that its bytes take, less what one row needs from its first load to its last store, up to a
  // limit.
  const int64_t bytes = rows * args.in.size * (args.in.width() + width_of(args.out_dtype));
  const int64_t cycles = std::clamp<int64_t>(bytes / capacity.processors / 12 - 3200, 0, 5000);
  return {uint32_t(teams > wave ? divide_up(rows, 2) : 0), uint32_t(cycles > 0 ? wave : 0),
          float(cycles) / wave};
}

}  // namespace cuda

void run(const SoftmaxArgs& args, const Launch& launch) {
  using namespace cuda;
  static Kernel<SoftmaxArgs, Overlap> kernels[] = {
      // by `Packing`
      Kernel(softmax_kernel<AnyTile<kRun>, true>),
      Kernel(softmax_kernel<PackedTile<Dtype::kBFloat16, false, kRun>, false>),
      Kernel(softmax_kernel<PackedTile<Dtype::kFloat16, false, kRun>, false>),
      Kernel(softmax_kernel<PackedTile<Dtype::kBFloat16, true, kRun>, true>),
      Kernel(softmax_kernel<PackedTile<Dtype::kFloat16, true, kRun>, true>),
      Kernel(softmax_kernel<PackedTile<Dtype::kFloat32, false, kRun>, false>)};
  int64_t strides = 0;
  for (const SoftmaxArgs::Axis& axis : args.axes) strides |= axis.in_stride;
  auto& kernel = kernels[int(packing_of(args.in, is_ragged(args.in, strides)))];
  Stream stream(launch);
  const Capacity capacity = kernel.capacity(stream);
  const Schedule s = choose_schedule(args, capacity, launch.schedule);
  const int64_t teams = args.in.size <= kTileSize ? divide_up(args.rows, s.warps) : args.rows;
  kernel.launch(stream, capacity, teams, s.blocks, s.warps, s.warps * kLanes * sizeof(float4), args,
                choose_overlap(args, teams, capacity, s));
}

}  // namespace specdec
