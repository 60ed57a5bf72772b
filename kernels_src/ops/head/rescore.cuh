// Lists one row with a team of blocks. Each block chooses the same tokens, and rescores its share
// of them with a warp for each. The first block collects their logits.
#pragma once

#include "cuda/warp/team.cuh"
#include "ops/head/choice.cuh"

namespace specdec::head {

// `product_of_lane` for a row that is made of whole runs, with many loads in flight.
template <Dtype kDtype>
SPECDEC_INLINE float product_of_vectors(const Row& weights, const float* state) {
  constexpr int kVectors = kDtype == Dtype::kFloat32 ? 2 : 1;  // in a run
  constexpr int kAtOnce = 8 / kVectors;
  const int runs = weights.size / kRunSize;
  float sum = 0.f;
#pragma unroll 1
  for (int first = lane_id(); first < runs; first += kAtOnce * kLanes) {
    const char* at = weights.data + first * kVectors * sizeof(Run::Half);
    const float* own_state = Run::widened_from(state, first);
    Run::Half vectors[kAtOnce][kVectors] = {};
    Run states[kAtOnce] = {};
#pragma unroll
    for (int turn = 0; turn < kAtOnce; ++turn) {
      if (first + turn * kLanes >= runs) continue;
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        uint32_t* words = vectors[turn][i].words;
        asm volatile("ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                     : "l"(at + (turn * kLanes * kVectors + i) * sizeof(Run::Half)));
      }
      states[turn] = Run::widened_at(own_state, turn * kLanes);
    }
#pragma unroll
    for (int turn = 0; turn < kAtOnce; ++turn)
      sum += Run::decoded(kDtype, vectors[turn]).dot(states[turn]);
  }
  return sum;
}

SPECDEC_INLINE float product_of_warp(const Row& weights, const float* state) {
  if (!Run::has_vectors(weights) || weights.size % kRunSize)
    return warp_sum(product_of_lane(weights, state, lane_id()));
  return warp_sum(
      weights.dtype == Dtype::kBFloat16  ? product_of_vectors<Dtype::kBFloat16>(weights, state)
      : weights.dtype == Dtype::kFloat16 ? product_of_vectors<Dtype::kFloat16>(weights, state)
                                         : product_of_vectors<Dtype::kFloat32>(weights, state));
}

// Starts a row on its way, so that the warp waits for memory only once.
SPECDEC_INLINE void prefetch_row(const Row& weights) {
  constexpr int kLineBytes = 128;
  const int bytes = Run::has_vectors(weights) ? weights.size * weights.width() : 0;
#pragma unroll 1
  for (int at = lane_id() * kLineBytes; at < bytes; at += kLanes * kLineBytes)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(weights.data + at));
}

// `key_at` gives the keys of the logits, in any order.
template <class KeyAt>
SPECDEC_INLINE void write_lists(const Lists& out, int64_t row, int count, KeyAt key_at) {
  if (const int gap = count + threadIdx.x; gap < out.keep)
    put_entry(out, row, gap, Key::of_logit(-INFINITY, 0));
  each_rank(count, key_at, [&](int i, int rank) {
    if (rank < out.keep) put_entry(out, row, rank, key_at(i));
  });
}

__global__ void __launch_bounds__(kChoosingThreads, 1)
    rescore_kernel(const __grid_constant__ HeadArgs args, bool releases_early) {
  struct alignas(16) Message {
    Key rescored;
    uint64_t padding;
  };
  __shared__ Choice choice;
  __shared__ Exchange<kLongestList> exchange;
  const Team team;
  const int64_t row = team.index;
  const float* state = args.widened + row * args.copy.columns;
  choice.clear();
  exchange.open(team);
  exchange.await_team(team);
  __syncthreads();
  wait_for_inputs(state);
  let_next_kernel_start(releases_early);

  const int count = choice.choose(args, row);
  const int first = team.rank + team.size * warp_id(),
            step = team.size * (kChoosingThreads / kLanes);
  const auto weights_of = [&](int i) { return args.weights.rows.at(choice.chosen[i].token(), 0); };
  if (first < count) prefetch_row(weights_of(first));
#pragma unroll 1
  for (int i = first; i < count; i += step) {
    if (i + step < count) prefetch_row(weights_of(i + step));
    const int token = choice.chosen[i].token();
    const float bias = args.weights.bias_of(token), product = product_of_warp(weights_of(i), state);
    const Message message{Key::of_logit(args.weights.logit(product, bias), token)};
    if (lane_id() == 0) exchange.send(team, 0, 0, i, message);
    __syncwarp();
  }
  if (team.rank > 0) return;

  const Message* messages = exchange.receive<Message>(team, 0, count);
  const auto key_at = [&](int i) { return messages[i].rescored; };
  if (!args.findings) return write_lists(args.out, row, count, key_at);
  if (const int i = threadIdx.x; i < args.out.rescored) {
    args.findings[row * args.out.rescored + i] =
        i < count ? finding_of(args.out, choice.chosen[i], key_at(i)) : Finding{-1};
  }
}

// The tokens that one rank with the whole head would have chosen are among those of all ranks.
__global__ void __launch_bounds__(kChoosingThreads)
    merge_kernel(const __grid_constant__ MergeArgs args) {
  __shared__ Choice choice;
  __shared__ Key rescored[kLongestList];
  choice.clear();
  __syncthreads();
  wait_for_inputs();
  const auto each_finding = [&](auto action) {
    for (int i = threadIdx.x; i < args.ranks * args.out.rescored; i += kChoosingThreads) {
      if (const Finding own = args.finding(blockIdx.x, i); own.token >= 0)
        action(Key::of(own.depth, own.token), own.logit);
    }
  };
  const int count = choice.choose_among(args.out.rescored, [&](auto action) {
    each_finding([&](Key key, float) { action(key.bits); });
  });
  each_finding([&](Key key, float logit) {
    for (int i = 0; i < count && !(choice.chosen[count - 1] < key); ++i) {
      if (choice.chosen[i].bits == key.bits) rescored[i] = Key::of_logit(logit, key.token());
    }
  });
  __syncthreads();
  write_lists(args.out, blockIdx.x, count, [&](int i) { return rescored[i]; });
}

}  // namespace specdec::head
