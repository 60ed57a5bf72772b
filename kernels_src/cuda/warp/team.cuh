// The blocks that share a row: a cluster from sm_90 on, and before that a single block.
#pragma once

#include "cuda/warp/lanes.cuh"

#if __CUDA_ARCH__ >= 900
#define SPECDEC_FROM_SM90(...) __VA_ARGS__
#else
#define SPECDEC_FROM_SM90(...)
#endif

namespace specdec::cuda {

// The grid is (blocks per team) x teams, laid out along x.
struct Team {
  int size = 1, rank = 0;
  uint32_t index = blockIdx.x;

  SPECDEC_INLINE Team() {
    SPECDEC_FROM_SM90(asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(size));
                      asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
                      asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));)
  }

  SPECDEC_INLINE Team(int size, int rank) : size(size), rank(rank) {}
  SPECDEC_INLINE static Team of_one() { return {1, 0}; }
};

// With programmatic dependent launch, the kernel before may still be writing our inputs.
//
// Work that is done before the wait overlaps with that kernel, but the compiler would move it after
// the wait. So the wait is made to depend on the `prepared` addresses, by a test that is always
// true: they are even, so their bitwise or cannot equal blockDim.y, which is 1.
template <class... T>
SPECDEC_INLINE void wait_for_inputs(const T*... prepared) {
#if __CUDA_ARCH__ >= 900
  const uint32_t bits = (0 | ... | reinterpret_cast<uintptr_t>(prepared));
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, %1; @p griddepcontrol.wait; }" ::"r"(bits),
               "r"(blockDim.y)
               : "memory");
#endif
}

// A next kernel that was launched as a dependent then runs beside this one, and has to wait for our
// outputs by itself. Not all do, so this is only for callers who ask.
SPECDEC_INLINE void let_next_kernel_start(bool is_wanted) {
  SPECDEC_FROM_SM90(if (is_wanted) asm volatile("griddepcontrol.launch_dependents;");)
}

// Like __syncthreads, but warps may reach it from different places in the code, which `bar.sync`
// does not allow.
SPECDEC_INLINE void block_sync() {
  asm volatile("barrier.sync 1, %0;" ::"r"(blockDim.x) : "memory");
}

// The same for all warps of a team, which then see what each has stored in any of its blocks.
SPECDEC_INLINE void team_sync(const Team& team) {
  if (team.size == 1) return block_sync();
  SPECDEC_FROM_SM90(asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" :: : "memory");)
}

SPECDEC_INLINE uint32_t shared_address(const void* variable) {
  return uint32_t(__cvta_generic_to_shared(variable));
}

// Of the same variable in another block of the team.
SPECDEC_INLINE uint32_t shared_address_in(int rank, const void* variable) {
  uint32_t remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(remote)
      : "r"(shared_address(variable)), "r"(rank));
  return remote;
}

// Adds to that variable atomically, and returns what it held.
SPECDEC_INLINE int add_in(const Team& team, int rank, int& variable, int value) {
#if __CUDA_ARCH__ >= 900
  if (team.size > 1) {
    int before;
    asm volatile("atom.relaxed.cluster.shared::cluster.add.s32 %0, [%1], %2;"
                 : "=r"(before)
                 : "r"(shared_address_in(rank, &variable)), "r"(value)
                 : "memory");
    return before;
  }
#endif
  return atomicAdd(&variable, value);
}

SPECDEC_INLINE void store_in(const Team& team, int rank, uint64_t& variable, uint64_t value) {
  if (team.size == 1) variable = value;
#if __CUDA_ARCH__ >= 900
  if (team.size > 1)
    asm volatile("st.shared::cluster.u64 [%0], %1;" ::"r"(shared_address_in(rank, &variable)),
                 "l"(value)
                 : "memory");
#endif
}

// Rounds of 16-byte messages between the blocks of a team. It lives in shared memory.
//
// A message is pushed into the receiver's table and counted there by an mbarrier, which takes one
// trip across the cluster where a barrier and a remote read take three. Rounds alternate between
// two tables. That is enough if every block sends to every block in each round: then none can be
// two rounds ahead of another.
template <int kSlots>
class Exchange {
 public:
  // Every thread calls `open` first, and `await_team` before it sends.
  SPECDEC_INLINE void open(const Team& team) {
#if __CUDA_ARCH__ >= 900
    if (team.size == 1) return;
    if (threadIdx.x == 0) {
      for (const uint64_t& counter : counters_) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(&counter))
                     : "memory");
      }
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncthreads();
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
#endif
  }

  SPECDEC_INLINE void await_team(const Team& team) {
    SPECDEC_FROM_SM90(
        if (team.size > 1) asm volatile("barrier.cluster.wait.aligned;" :: : "memory");)
  }

  template <class Message>
  SPECDEC_INLINE void send(const Team& team, int round, int rank, int slot,
                           const Message& message) {
    const uint4 words = bit_cast<uint4>(message);
    uint4& place = tables_[round & 1][slot];
    if (team.size == 1) {
      place = words;
      return;
    }
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
        " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(shared_address_in(rank, &place)),
        "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w),
        "r"(shared_address_in(rank, &counters_[round & 1]))
        : "memory");
#endif
  }

  // A warp sends the message that all its lanes hold to every block, this one included.
  template <class Message>
  SPECDEC_INLINE void broadcast(const Team& team, int round, int slot, const Message& message) {
    if (lane_id() < team.size) send(team, round, lane_id(), slot, message);
    __syncwarp();
  }

  // In each round, every warp calls either `leave` or `receive`, and warp 0 receives.
  SPECDEC_INLINE void leave(const Team& team) {
    if (team.size == 1) block_sync();
  }

  template <class Message>
  SPECDEC_INLINE const Message* receive(const Team& team, int round, int count) {
    if (team.size == 1) {
      block_sync();
    } else {
      await_messages(round, count);
    }
    return reinterpret_cast<const Message*>(tables_[round & 1]);
  }

 private:
  SPECDEC_INLINE void await_messages(int round, int count) {
#if __CUDA_ARCH__ >= 900
    const uint32_t counter = shared_address(&counters_[round & 1]);
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(counter),
                   "r"(count * int(sizeof(uint4)))
                   : "memory");
    }
    for (uint32_t done = 0; !done;) {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
          " selp.b32 %0, 1, 0, p; }"
          : "=r"(done)
          : "r"(counter), "r"(round >> 1 & 1)
          : "memory");
    }
    __syncwarp();
#endif
  }

  uint4 tables_[2][kSlots];
  uint64_t counters_[2];
};

}  // namespace specdec::cuda
