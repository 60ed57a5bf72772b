// Softmax that reads a row once and writes it once: a team holds the row in its registers, a tile
// to a warp. Where a row has more tiles than the team has warps, the others are read again.

#include "cuda/runtime.h"
#include "cuda/summary.cuh"
#include "cuda/team.cuh"
#include "cuda/tile.cuh"

namespace specdec {
namespace cuda {

// Runs of 4 make every store of fp32 a whole, coalesced 16 bytes.
constexpr int kRun = 4;
// Nothing is drawn here, so there can be more stripes, and longer rows stay in registers.
constexpr int kWideStripes = 2 * kStripes;

SPECDEC_INLINE uint32_t pack_pair(Dtype dtype, float low, float high) {
  uint32_t pair;
  if (dtype == Dtype::kFloat16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// `turntable` is the warp's own. Rows that cannot take vectors pass through it, so that adjacent
// lanes still write adjacent tokens.
SPECDEC_INLINE void store_tile(const float (&values)[kLaneSize], char* out, Dtype dtype, int size,
                               int tile, float4* turntable) {
  constexpr int kSpan = kRun * kLanes;
  const bool vectors = size % kRun == 0 && reinterpret_cast<uintptr_t>(out) % 16 == 0;
  const int first = tile * kTileSize + lane_id() * (vectors ? kRun : 1), left = size - first;
  float* wide = reinterpret_cast<float*>(out) + first;
  uint16_t* narrow = reinterpret_cast<uint16_t*>(out) + first;
  const auto for_runs = [&](auto action) {
#pragma unroll
    for (int run = 0; run < kLaneSize / kRun; ++run) {
      const float* v = values + run * kRun;
      action(run * kSpan, make_float4(v[0], v[1], v[2], v[3]));
    }
  };
  if (vectors && dtype == Dtype::kFloat32 && (tile + 1) * kTileSize <= size) {
    for_runs([&](int at, float4 v) { __stcs(reinterpret_cast<float4*>(wide + at), v); });
  } else if (vectors && dtype == Dtype::kFloat32) {
    for_runs([&](int at, float4 v) {
      if (at < left) __stcs(reinterpret_cast<float4*>(wide + at), v);
    });
  } else if (vectors) {
    for_runs([&](int at, float4 v) {
      const uint2 pairs{pack_pair(dtype, v.x, v.y), pack_pair(dtype, v.z, v.w)};
      if (at < left) *reinterpret_cast<uint2*>(narrow + at) = pairs;
    });
  } else {
    for_runs([&](int at, float4 v) {
      turntable[lane_id()] = v;
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kSpan; i += kLanes) {
        const float value = reinterpret_cast<const float*>(turntable)[i + lane_id()];
        if (at + i < left && dtype == Dtype::kFloat32) wide[at + i] = value;
        if (at + i < left && dtype != Dtype::kFloat32)
          narrow[at + i] = pack_pair(dtype, value, 0.f);
      }
      __syncwarp();
    });
  }
}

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

template <class Tile>
__global__ void __maxnreg__(56) softmax_kernel(const __grid_constant__ SoftmaxArgs args) {
  __shared__ Exchange<kWideStripes> exchange;
  extern __shared__ float4 turntables[];
  const Team team;
  exchange.open(team);
  const int warp = warp_id(), tiles = tile_count(args.in.size), stripes = min(tiles, kWideStripes);
  const int first_stripe = team.rank + team.size * warp;
  const int stripe_step = team.size * (blockDim.x / kLanes);
  SoftmaxRow row(args, team.index);
  row.in.holds_probabilities = false;
  const Cell temperature_cell = args.temperature.at(row.temperature_at);
  exchange.await_team(team);
  wait_for_inputs(temperature_cell.address, row.in.data, row.out);
  let_next_kernel_start();
  if (first_stripe >= stripes) return exchange.leave(team);
  const Number stored_temperature = temperature_cell.load();

  float values[kLaneSize], temperature, scale, held_max;
  int tile = first_stripe;
  Summary whole;
  for (Summary share{};;) {
    Tile logits;
    logits.load(row.in, tile);
    const int stripe = tile % kWideStripes;
    const bool stripe_ends = tile + kWideStripes >= tiles;
    const int next = stripe_ends ? stripe + stripe_step : tile + kWideStripes;
    const bool last = stripe_ends && next >= stripes;
    temperature = stored_temperature.real();
    scale = scale_of(temperature);
    logits.settle(row.in);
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
    if (scale > 0.f || !valid) {
      const float factor = weight(held_max, whole.max, scale) * normaliser;
#pragma unroll
      for (float& value : values) value *= factor;
    } else {
      const int distance = whole.index - token_at<kRun>(tile, lane_id(), 0);
#pragma unroll
      for (int i = 0; i < kLaneSize; ++i) values[i] = distance == token_at<kRun>(0, 0, i);
    }
    store_tile(values, row.out, args.out_dtype, args.in.size, tile, turntables + warp * kLanes);
    if (tile >= kWideStripes) {
      tile -= kWideStripes;
    } else if ((tile -= stripe_step) >= 0) {
      tile += (tiles - 1 - tile) / kWideStripes * kWideStripes;
    } else {
      return;
    }
    Tile logits;
    logits.load(row.in, tile);
    logits.settle(row.in);
    held_max = weigh_into(values, logits, scale, tile).max;
  }
}

// A warp for each stripe, in small blocks, so that one block's loads overlap another's stores.
Schedule choose_schedule(const SoftmaxArgs& args, const Capacity& capacity, Schedule s) {
  const int stripes = std::min(tile_count(args.in.size), kWideStripes);
  // When all rows run at once there is no such overlap, and blocks had better not share processors.
  const bool one_wave = 2 * args.rows * stripes <= capacity.processors * capacity.warps;
  const bool crowded = 4 * args.rows * divide_up(stripes, 8) > 3 * capacity.processors;
  if (!s.blocks) s.blocks = divide_up(stripes, one_wave && crowded ? 16 : 8);
  s.blocks = std::min({s.blocks, capacity.team_blocks, stripes});
  if (!s.warps) {
    s.warps = divide_up(stripes, s.blocks);
    if (!one_wave && 3 * s.warps > capacity.warps)
      s.warps = std::min<int>(divide_up(s.warps, 2), 16);
  }
  s.warps = std::min({s.warps, capacity.block_warps, stripes});
  return s;
}

}  // namespace cuda

void run(const SoftmaxArgs& args, const Launch& launch) {
  using namespace cuda;
  static Kernel<SoftmaxArgs> kernels[] = {
      // by `Packing`
      Kernel(softmax_kernel<AnyTile<kRun>>),
      Kernel(softmax_kernel<PackedTile<Dtype::kBFloat16, kRun>>),
      Kernel(softmax_kernel<PackedTile<Dtype::kFloat16, kRun>>),
      Kernel(softmax_kernel<PackedTile<Dtype::kFloat32, kRun>>)};
  int64_t strides = 0;
  for (const SoftmaxArgs::Axis& axis : args.axes) strides |= axis.in_stride;
  auto& kernel = kernels[int(packing_of(args.in, strides))];
  const OnDevice on_device(launch.device);
  const Capacity capacity = kernel.capacity(launch.device);
  const Schedule s = choose_schedule(args, capacity, launch.schedule);
  kernel.launch(launch, capacity, args.rows, s.blocks, s.warps, s.warps * kLanes * sizeof(float4),
                args);
}

}  // namespace specdec
