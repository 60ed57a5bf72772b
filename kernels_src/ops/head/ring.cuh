// A ring of stages in shared memory, which some warps fill from global memory and others read.
//
// Each stage has a barrier that completes when it is full, and one for when all have read it.
// Hopper copies in bulk. Other GPUs copy 16 bytes a lane.
#pragma once

#include "cuda/warp/team.cuh"

namespace specdec::cuda {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kCopiesInBulk = true;
#else
constexpr bool kCopiesInBulk = false;
#endif

struct RingBarriers {
  static constexpr int kMostStages = 16;

  uint64_t full[kMostStages], empty[kMostStages];

  // By all threads of the block. The counts are of warps.
  SPECDEC_INLINE void open(int fillers, int readers) {
    const auto start = [](uint64_t& barrier, int count) {
      asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(count)
                   : "memory");
    };
    if (threadIdx.x < kMostStages) {
      start(full[threadIdx.x], fillers * (kCopiesInBulk ? 1 : kLanes));
      start(empty[threadIdx.x], readers * kLanes);
      SPECDEC_FROM_SM90(asm volatile("fence.proxy.async.shared::cta;" :: : "memory");)
    }
    __syncthreads();
  }
};

// One warp's place in the ring. All its lanes make each call.
class Ring {
 public:
  SPECDEC_INLINE Ring(RingBarriers& barriers, int stages)
      : barriers_(shared_address(&barriers)), stages_(stages) {}

  SPECDEC_INLINE int stage() const { return stage_; }

  // Waits until the stage is free, and copies `count` pieces into it, which are `bytes` long and
  // lie `stride` apart at their source.
  SPECDEC_INLINE void fill(uint32_t to, const char* from, int bytes, int count, int64_t stride) {
    await(empty(), lap_ ^ 1);
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    if (lane_id() == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(full()),
                   "r"(count * bytes)
                   : "memory");
#pragma unroll 1
      for (int piece = 0; piece < count; ++piece) {
        asm volatile(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, "
            "[%3];" ::"r"(to + piece * bytes),
            "l"(from + piece * stride), "r"(bytes), "r"(full())
            : "memory");
      }
    }
    __syncwarp();
#else
    for (int piece = 0; piece < count; ++piece, to += bytes, from += stride) {
      for (int at = lane_id() * 16; at < bytes; at += kLanes * 16) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to + at), "l"(from + at)
                     : "memory");
      }
    }
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(full()) : "memory");
#endif
    advance();
  }

  // A warp that has filled stages calls this before it ends.
  SPECDEC_INLINE static void finish_filling() {
    if (!kCopiesInBulk) asm volatile("cp.async.wait_all;" ::: "memory");
  }

  // Waits until the stage is full, and moves on. The result is for `release`, and is not 0.
  SPECDEC_INLINE uint32_t take() {
    await(full(), lap_);
    const uint32_t ticket = empty();
    advance();
    return ticket;
  }

  // One lane could arrive for its warp, but racecheck would not see that the others have read.
  SPECDEC_INLINE static void release(uint32_t ticket) {
    asm volatile("{ .reg .b64 t; mbarrier.arrive.shared.b64 t, [%0]; }" ::"r"(ticket) : "memory");
  }

 private:
  SPECDEC_INLINE uint32_t full() const { return barriers_ + stage_ * sizeof(uint64_t); }
  SPECDEC_INLINE uint32_t empty() const { return full() + sizeof(RingBarriers::full); }

  SPECDEC_INLINE void advance() {
    if (++stage_ == stages_) stage_ = 0, lap_ ^= 1;
  }

  // A new barrier counts as having completed a phase of parity 1.
  SPECDEC_INLINE static void await(uint32_t barrier, int parity) {
    for (uint32_t done = 0; !done;) {
      asm volatile(
#if __CUDA_ARCH__ >= 900
          "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2;"
#else
          "{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2;"
#endif
          " selp.b32 %0, 1, 0, p; }"
          : "=r"(done)
          : "r"(barrier), "r"(parity)
          : "memory");
    }
    __syncwarp();
  }

  const uint32_t barriers_;
  const int stages_;
  int stage_ = 0, lap_ = 0;
};

}  // namespace specdec::cuda
