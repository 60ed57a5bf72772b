#include "cuda/runtime/for_each_item.cuh"
#include "ops/head/rescore.cuh"
#include "ops/head/rounding.h"
#include "ops/head/screen.cuh"
#include "ops/head/spread.h"

namespace specdec::head {
namespace {

using Rounding = Block<kRoundingThreads>;

__global__ void __launch_bounds__(kRoundingThreads)
    pack_kernel(const __grid_constant__ PackArgs args) {
  extern __shared__ Run runs[];
  pack_token<Rounding>(args, blockIdx.x, runs);
}

__global__ void __launch_bounds__(kRoundingThreads)
    round_kernel(const __grid_constant__ HeadArgs args) {
  extern __shared__ Run runs[];
  // The states' lines are in the cache, and these are not.
  for (int run = threadIdx.x * 4; run < (2 + kDirections) * args.copy.runs();
       run += kRoundingThreads * 4)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(args.copy.statistics + run));
  wait_for_inputs();
  let_next_kernel_start(true);
  round_state<Rounding>(args, blockIdx.x, runs);
}

// For the kernels after a call's first, which start while the one before them runs.
Launch following(Launch launch) { return launch.pdl = Pdl::kStartEarly, launch; }

template <int kSlab>
void round_and_screen(HeadArgs& args, const Launch& launch) {
  static Kernel rounding(round_kernel);
  static Kernel screening(screen_kernel<kSlab>);
  const int64_t slabs = divide_up(args.rows, kSlab);
  args.slab = kSlab;
  const Launch next = following(launch);
  Stream stream(launch), behind(next);
  const Capacity capacity = screening.capacity(stream);
  rounding.launch(stream, rounding.capacity(stream),
                  {slabs * kSlab, 1, kRoundingThreads / kLanes, args.copy.columns * sizeof(float)},
                  args);

  // Longer chunks cost fewer barriers, but the ring has to keep enough of them in flight.
  constexpr int kEnoughStages = 4, kMostSteps = 4;
  const Schedule& forced = launch.schedule;
  ScreenPlan plan{std::min(forced.warps ? forced.warps : capacity.processors, args.copy.tiles), 0,
                  1};
  const int fitting = capacity.shared_bytes / plan.stage_bytes(kSlab);
  plan.steps = std::clamp(
      forced.teams ? forced.teams : std::min(fitting / kEnoughStages, kMostSteps), 1, fitting / 2);
  plan.stages =
      std::clamp(fitting / plan.steps, 2,
                 std::clamp(forced.polls ? forced.polls : 99, 2, RingBarriers::kMostStages));
  screening.launch(
      behind, capacity,
      {slabs * plan.blocks, 1, kScreenWarps, size_t(plan.stages) * plan.stage_bytes(kSlab)}, args,
      plan);
}

void rescore(const HeadArgs& args, const Launch& launch) {
  constexpr int kMostBlocks = 8;
  static Kernel kernel(rescore_kernel);
  const Launch next = following(launch);
  Stream stream(next);
  const Capacity capacity = kernel.capacity(stream);
  const int warps = kChoosingThreads / kLanes, forced = launch.schedule.blocks;
  int blocks = 1;
  while (2 * blocks <= std::min(capacity.team_blocks, forced ? forced : kMostBlocks) &&
         (forced || capacity.reachable[__builtin_ctz(2 * blocks)] >= 2 * blocks * args.rows))
    blocks *= 2;
  kernel.launch(stream, capacity, {args.rows, blocks, warps}, args,
                launch.pdl == Pdl::kStartAndReleaseEarly);
}

}  // namespace

void run(const PackArgs& args, const Launch& launch) {
  static Kernel kernel(pack_kernel);
  Stream stream(launch);
  kernel.launch(stream, kernel.capacity(stream),
                {args.copy.tiles * kTileTokens, 1, kRoundingThreads / kLanes,
                 args.copy.columns * sizeof(float)},
                args);
}

// The slabs are as few, and then as small, as they can be.
void run(HeadArgs args, const Launch& launch) {
  const int64_t least = divide_up(args.rows, divide_up(args.rows, kLargestSlab));
  (least <= 16   ? round_and_screen<16>
   : least <= 32 ? round_and_screen<32>
   : least <= 64 ? round_and_screen<64>
   : least <= 96 ? round_and_screen<96>
                 : round_and_screen<kLargestSlab>)(args, launch);
  rescore(args, launch);
}

void run(const Spread& task, int64_t items, const Launch& launch) {
  for_each_item(task, items, launch);
}

void run(const MergeArgs& args, const Launch& launch) {
  static Kernel kernel(merge_kernel);
  Stream stream(launch);
  kernel.launch(stream, kernel.capacity(stream), {args.rows, 1, kChoosingThreads / kLanes}, args);
}

}  // namespace specdec::head
