// Softmax that reads a row once and writes it once: a team holds the row in its registers, a tile
// to a warp. Where a row has more tiles than the team has warps, the others are read again.

#include "cuda/passes/summary.cuh"
#include "cuda/runtime/kernel.h"
#include "cuda/tiles/any_tile.cuh"
#include "cuda/warp/team.cuh"
#include "ops/softmax/args.h"
#include "ops/softmax/store.cuh"

namespace specdec {
namespace cuda {

// Nothing is drawn here, so there can be more stripes, and longer rows stay in registers.
constexpr int kWideStripes = 2 * kStripes;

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

// Aligned rows of float32 gain nothing from a prefetch.
template <class Tile>
constexpr bool kPrefetches = Tile::kTwoFit || Tile::kAnyRow;

// The row to prefetch, which has no data if there is none.
template <class Tile>
SPECDEC_INLINE Row row_ahead(const SoftmaxArgs& args, Row row, uint32_t index,
                             const Overlap& overlap) {
  const uint32_t later = index + overlap.rows_ahead;
  const bool exists = kPrefetches<Tile> && overlap.rows_ahead && later < args.rows;
  row.data = exists ? SoftmaxRow(args, later).in.data : nullptr;
  return row;
}

SPECDEC_INLINE void pause(uint32_t cycles) {
  for (const uint32_t start = clock(); uint32_t(clock()) - start < cycles;) {
  }
}

// One warp's part of a row. It holds the weights of the last tile that it has read.
template <class Tile>
class RowShare {
 public:
  SPECDEC_INLINE RowShare(const SoftmaxRow& row, int first_stripe, int stripe_step)
      : row_(row),
        tiles_(tile_count(row.in.size)),
        stripe_step_(stripe_step),
        tile_(first_stripe) {}

  // Reads the warp's stripes, and hands each one's summary to `send`. The same tiles of `ahead`, if
  // it has data, are prefetched.
  template <class Send>
  SPECDEC_INLINE void reduce(const Number& temperature, const Row& ahead, Send send) {
    for (Summary share{};;) {
      Tile logits;
      logits.load(row_.in, tile_);
      // This comes after our own loads, which it would hold up.
      if (kPrefetches<Tile> && ahead.data) prefetch_tile(ahead, tile_);
      const int stripe = tile_ % kWideStripes;
      const bool stripe_ends = tile_ + kWideStripes >= tiles_;
      const int next = stripe_ends ? stripe + stripe_step_ : tile_ + kWideStripes;
      const bool is_last = stripe_ends && next >= min(tiles_, kWideStripes);
      temperature_ = temperature.real();
      scale_ = scale_of(temperature_);
      const Summary part = weigh(logits);
      share = tile_ == stripe ? part : merge(share, part, scale_);
      if (stripe_ends) send(stripe, across_lanes(share, scale_ > 0.f, scale_ == 0.f));
      if (is_last) return;
      tile_ = next;
    }
  }

  SPECDEC_INLINE float scale() const { return scale_; }

  // Goes through the tiles backwards, so as to start with the one that is still in the registers.
  SPECDEC_INLINE void write(const Summary& whole, Dtype dtype, float4* turntable) {
    const bool is_valid = is_finite(whole.max) && is_valid_temperature(temperature_);
    const float normaliser = is_valid ? reciprocal(whole.mass) : NAN;
    for (;;) {
      float factor = weight(held_max_, whole.max, scale_) * normaliser;
      if (scale_ == 0.f && is_valid) factor = 1.f, make_one_hot(whole.index);
      store_tile<!Tile::kIsAligned>(values_, factor, row_.out, dtype, row_.in.size, tile_,
                                    turntable);
      if (!step_back()) return;
      Tile logits;
      logits.load(row_.in, tile_);
      weigh(logits);
    }
  }

 private:
  // Keeps the tile's weights, relative to its own maximum.
  SPECDEC_INLINE Summary weigh(Tile& logits) {
    logits.settle(row_.in, tile_);
    const float max = held_max_ = warp_max(logits.max());
    const int first = scale_ > 0.f ? 0 : first_token_at<kRun>(logits, max, tile_);
#pragma unroll
    for (int i = 0; i < kLaneSize; ++i) values_[i] = partial_weight(logits[i], max, scale_);
    return {max, sum_values<kLaneSize>([&](int i) { return values_[i]; }), first};
  }

  SPECDEC_INLINE void make_one_hot(int token) {
    const int distance = token - token_at<kRun>(tile_, lane_id(), 0);
#pragma unroll
    for (int i = 0; i < kLaneSize; ++i) values_[i] = distance == token_at<kRun>(0, 0, i);
  }

  SPECDEC_INLINE bool step_back() {
    if (tile_ >= kWideStripes) {
      tile_ -= kWideStripes;
    } else if ((tile_ -= stripe_step_) >= 0) {
      tile_ += (tiles_ - 1 - tile_) / kWideStripes * kWideStripes;
    } else {
      return false;
    }
    return true;
  }

  const SoftmaxRow& row_;
  const int tiles_, stripe_step_;
  int tile_;
  float values_[kLaneSize], held_max_, temperature_, scale_;
};

template <class Tile>
__global__ void __maxnreg__(56)
    softmax_kernel(const __grid_constant__ SoftmaxArgs args, Overlap overlap) {
  __shared__ Exchange<kWideStripes> exchange;
  extern __shared__ float4 turntables[];
  const Team team;
  exchange.open(team);
  const int warp = warp_id(), stripes = min(tile_count(args.in.size), kWideStripes);
  const int stripe_step = team.size * (blockDim.x / kLanes);
  const bool warp_has_row = stripes == 1;  // a row of one tile gets a warp, and not a team
  const uint32_t index = warp_has_row ? team.index * stripe_step + warp : team.index;
  const int first_stripe = warp_has_row ? 0 : team.rank + team.size * warp;
  SoftmaxRow row(args, index);
  row.in.holds_probabilities = false;
  const Cell temperature_cell = args.temperature.at(row.temperature_at);
  const Row ahead = row_ahead<Tile>(args, row.in, index, overlap);
  exchange.await_team(team);
  wait_for_inputs(temperature_cell.address, row.in.data, row.out, ahead.data);
  let_next_kernel_start(args.releases_early);
  if (index >= args.rows) return;
  if (first_stripe >= stripes) return exchange.leave(team);
  const Number temperature = temperature_cell.load();
  if (team.index < overlap.first_wave) pause(team.index * overlap.stagger);

  RowShare<Tile> share(row, first_stripe, stripe_step);
  Summary whole;
  share.reduce(temperature, ahead, [&](int stripe, const Summary& summary) {
    whole = summary;
    if (!warp_has_row) exchange.broadcast(team, 0, stripe, summary);
  });
  if (!warp_has_row)
    whole = fold_table(exchange.receive<Summary>(team, 0, stripes), stripes, share.scale());
  share.write(whole, args.out_dtype, turntables + warp * kLanes);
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
      Kernel(softmax_kernel<TileFor<Packing::kAnyRow, kRun>>),
      Kernel(softmax_kernel<TileFor<Packing::kBFloat16, kRun>>),
      Kernel(softmax_kernel<TileFor<Packing::kFloat16, kRun>>),
      Kernel(softmax_kernel<TileFor<Packing::kRaggedBFloat16, kRun>>),
      Kernel(softmax_kernel<TileFor<Packing::kRaggedFloat16, kRun>>),
      Kernel(softmax_kernel<TileFor<Packing::kFloat32, kRun>>)};
  int64_t strides = 0;
  for (const SoftmaxArgs::Axis& axis : args.axes) strides |= axis.in_stride;
  auto& kernel = kernels[int(packing_of(args.in, is_ragged(args.in, strides)))];
  Stream stream(launch);
  const Capacity capacity = kernel.capacity(stream);
  const Schedule s = choose_schedule(args, capacity, launch.schedule);
  const int64_t teams = args.in.size <= kTileSize ? divide_up(args.rows, s.warps) : args.rows;
  kernel.launch(stream, capacity, {teams, s.blocks, s.warps, s.warps * kLanes * sizeof(float4)},
                args, choose_overlap(args, teams, capacity, s));
}

}  // namespace specdec
