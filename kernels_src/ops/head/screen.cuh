// Scores every token for a slab of states. Each block takes a share of the tiles, in passes.
//
// A pass has a tile for each of four squads of four warps, and goes through the columns in chunks.
// Two warps of a fifth squad fill a ring with each chunk's weights and states. A squad unpacks one
// span of its weights while the tensor cores multiply the one before. Small slabs are bound by the
// bytes of the copy, and large ones by the tensor cores.
#pragma once

#include "ops/head/key.h"
#include "ops/head/ring.cuh"
#include "ops/head/tensor_cores.cuh"

namespace specdec::head {

using namespace cuda;

constexpr int kSquads = 4, kSquadWarps = 4, kScreenWarps = (kSquads + 1) * kSquadWarps;
constexpr int kTileStepBytes = kTileTokens * kStepColumns / 4;

// One field of each of four bytes, as `kLevel` describes. The compiler would mask in two steps.
SPECDEC_INLINE uint32_t levels_in(uint32_t bytes, int field) {
  uint32_t levels;
  asm volatile("lop3.b32 %0, %1, 0xc0c0c0c0, %2, 0xea;"
               : "=r"(levels)
               : "r"(bytes << 2 * field), "n"(kLevel * 0x01010101));
  return levels;
}

struct ScreenPlan {
  int blocks;  // for each slab
  int stages;
  int steps;  // in a chunk

  // A stage holds the states, and then each tile's weights.
  SPECDEC_ANYWHERE int state_bytes(int slab) const { return steps * kStepColumns * slab; }
  SPECDEC_ANYWHERE int stage_bytes(int slab) const {
    return state_bytes(slab) + steps * kSquads * kTileStepBytes;
  }
};

template <int kSlab>
class Screen {
 public:
  static constexpr int kPiece = kSlab < 32 ? kSlab : 32;  // of the states, whose scores are staged

  struct Shared {
    RingBarriers barriers;
    Terms terms[kSlab];
    // The padding keeps the lanes' stores in different banks.
    alignas(16) uint32_t scores[kSquads][kPiece][kTileTokens / 2 + 4];
  };

  SPECDEC_INLINE Screen(const HeadArgs& args, const ScreenPlan& plan, Shared& shared, char* stages)
      : args_(args),
        plan_(plan),
        shared_(shared),
        stages_(shared_address(stages)),
        ring_(shared.barriers, plan.stages) {}

  SPECDEC_INLINE void run() {
    shared_.barriers.open(2, kSquads * kSquadWarps);
    let_next_kernel_start(true);
    const int squad = warp_id() / kSquadWarps;
    if (squad < kSquads) {
      SPECDEC_ON_HOPPER(asm volatile("setmaxnreg.inc.sync.aligned.u32 112;");)
      score(squad);
    } else {
      SPECDEC_ON_HOPPER(asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");)
      if (warp_id() % kSquadWarps == 0) fetch_weights();
      if (warp_id() % kSquadWarps == 1) fetch_states();
    }
  }

 private:
  SPECDEC_INLINE int64_t first_row() const { return int64_t(blockIdx.x / plan_.blocks) * kSlab; }
  SPECDEC_INLINE int step_count() const { return args_.copy.columns / kStepColumns; }
  SPECDEC_INLINE uint32_t stage() const {
    return stages_ + ring_.stage() * plan_.stage_bytes(kSlab);
  }

  // Calls `action(first tile, tiles)`. The passes are as equal as they can be.
  template <class Action>
  SPECDEC_INLINE void each_pass(Action action) const {
    const uint32_t block = blockIdx.x % plan_.blocks, tiles = args_.copy.tiles;
    const int end = tiles * (block + 1) / plan_.blocks;
    for (int first = tiles * block / plan_.blocks, count; first < end; first += count) {
      const uint32_t left = end - first;
      count = left / ((left + kSquads - 1) / kSquads);
      action(first, count);
    }
  }

  // Calls `action(first step, steps)`.
  template <class Action>
  SPECDEC_INLINE void each_chunk(Action action) const {
#pragma unroll 1
    for (int first = 0; first < step_count(); first += plan_.steps)
      action(first, min(plan_.steps, step_count() - first));
  }

  // The kernel before this one writes only states, and lets it start once all earlier ones have
  // ended. So the first weights are fetched while the states are being rounded.
  SPECDEC_INLINE void fetch_weights() {
    const int64_t stride = int64_t(step_count()) * kTileStepBytes;
    each_pass([&](int tile, int tiles) {
      const char* first = reinterpret_cast<const char*>(args_.copy.fields) + tile * stride;
      each_chunk([&](int step, int steps) {
        ring_.fill(stage() + plan_.state_bytes(kSlab), first + step * kTileStepBytes,
                   steps * kTileStepBytes, tiles, stride);
      });
    });
    ring_.finish_filling();
  }

  SPECDEC_INLINE void fetch_states() {
    constexpr int kStepBytes = kStepColumns * kSlab;
    const char* first = reinterpret_cast<char*>(args_.rounded) + first_row() * args_.copy.columns;
    wait_for_inputs(first);
    each_pass([&](int, int) {
      each_chunk([&](int step, int steps) {
        ring_.fill(stage(), first + step * kStepBytes, steps * kStepBytes, 1, 0);
      });
    });
    ring_.finish_filling();
  }

  // A lane's two rows of the products are adjacent tokens, so that their scores fill one word.
  SPECDEC_INLINE static int own_token() { return threadIdx.x % (kSquadWarps * kLanes) / 4 * 2; }

  SPECDEC_INLINE void score(int squad) {
    wait_for_inputs();
    if (threadIdx.x < kSlab) shared_.terms[threadIdx.x] = args_.terms[first_row() + threadIdx.x];
    asm volatile("bar.sync 1, %0;" ::"n"(kSquads * kSquadWarps * kLanes) : "memory");
    each_pass([&](int first, int tiles) {
      if (squad >= tiles) return each_chunk([&](int, int) { ring_.release(ring_.take()); });
      const Terms* terms = args_.copy.terms + (first + squad) * kTileTokens + own_token();
      asm volatile("prefetch.global.L1 [%0];" ::"l"(__cvta_generic_to_global(terms)));
      int sums[kSlab / 2] = {};
      uint32_t last = 0;  // the stage whose products may still be under way
      each_chunk([&](int, int steps) {
        uint32_t states = stage();
        uint32_t weights = states + plan_.state_bytes(kSlab) + squad * steps * kTileStepBytes +
                           own_token() * kSpanBytes + threadIdx.x % 4 * 4;
        const uint32_t taken = ring_.take();
#pragma unroll 1
        for (int step = 0; step < steps; ++step) {
          add_span(sums, weights, states);
          if (last) ring_.release(last), last = 0;
          add_span(sums, weights, states);
        }
        last = taken;
      });
      await_products<0>(sums);
      ring_.release(last);
      write(sums, squad, first + squad);
    });
  }

  // Starts the products of one span, moves on, and waits for those of the span before.
  SPECDEC_INLINE static void add_span(int (&sums)[kSlab / 2], uint32_t& weights, uint32_t& states) {
    uint32_t levels[2][4];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      uint32_t bytes;
      asm volatile("ld.shared.b32 %0, [%1];"
                   : "=r"(bytes)
                   : "r"(weights + row * kSpanBytes)
                   : "memory");
#pragma unroll
      for (int field = 0; field < 4; ++field)
        levels[field / 2][field % 2 * 2 + row] = levels_in(bytes, field);
    }
    begin_products();
#pragma unroll
    for (int half = 0; half < 2; ++half)
      multiply<kSlab>(sums, levels[half], states + half * 32 * kSlab);
    end_products();
    await_products<1>(sums);
    weights += kTileTokens * kSpanBytes, states += kSpanColumns * kSlab;
  }

  // The scores pass through shared memory, so that eight lanes come to hold one state's tile.
  SPECDEC_INLINE void write(const int (&sums)[kSlab / 2], int squad, int tile) const {
    constexpr int kThreads = kSquadWarps * kLanes, kRuns = kTileTokens / kRunSize;
    const auto squad_sync = [&] {
      asm volatile("bar.sync %0, %1;" ::"r"(2 + squad), "n"(kThreads) : "memory");
    };
    const int thread = pinned_here(threadIdx.x) % kThreads;
    const Terms* own = args_.copy.terms + tile * kTileTokens + thread / 4 * 2;
    const Terms first = own[0], second = own[1];
    auto& staged = shared_.scores[squad];
#pragma unroll
    for (int piece = 0; piece < kSlab; piece += kPiece) {
#pragma unroll
      for (int i = 0; i < kPiece / 4; ++i) {
        const int state = i / 2 * 8 + thread % 4 * 2 + i % 2, at = piece / 2 + i / 2 * 4 + i % 2;
        const Terms terms = shared_.terms[piece + state];
        staged[state][thread / 4] =
            as_bfloat16s(score_of(sums[at], first, terms), score_of(sums[at + 2], second, terms));
      }
      squad_sync();
#pragma unroll
      for (int i = 0; i < kPiece; i += kThreads / kRuns) {
        const int state = i + thread / kRuns, run = thread % kRuns;
        const uint4 scores = reinterpret_cast<const uint4*>(staged[state])[run];
        uint32_t best = larger(larger(scores.x, scores.y), larger(scores.z, scores.w));
#pragma unroll
        for (int distance = 1; distance < kRuns; distance *= 2)
          best = larger(best, __shfl_xor_sync(kAllLanes, best, distance));
        const int64_t row = first_row() + piece + state, at = row * args_.copy.tiles + tile;
        if (row >= args_.rows) continue;
        reinterpret_cast<uint4*>(args_.scores)[at * kRuns + run] = scores;
        if (run == 0) args_.tile_depths[at] = uint16_t(Key::depths_of(larger(best, best >> 16)));
      }
      squad_sync();
    }
  }

  SPECDEC_INLINE static uint32_t as_bfloat16s(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }

  // Of each half. A NaN is the largest, as it is for `Key`.
  SPECDEC_INLINE static uint32_t larger(uint32_t a, uint32_t b) {
    uint32_t pair;
    asm("max.NaN.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
    return pair;
  }

  const HeadArgs& args_;
  const ScreenPlan& plan_;
  Shared& shared_;
  const uint32_t stages_;
  Ring ring_;
};

// A block starts with 96 registers a thread, which Hopper can then share out unevenly.
template <int kSlab>
__global__ void __launch_bounds__(kScreenWarps* kLanes, 1)
    screen_kernel(const __grid_constant__ HeadArgs args, const __grid_constant__ ScreenPlan plan) {
  __shared__ typename Screen<kSlab>::Shared shared;
  extern __shared__ __align__(128) char stages[];
  Screen<kSlab>(args, plan, shared, stages).run();
}

}  // namespace specdec::head
