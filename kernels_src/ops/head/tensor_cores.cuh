// Multiplies 64 tokens by a slab of states, over 32 columns of 8-bit integers, with four warps.
//
// A warp has 16 of the tokens in registers. Lane l holds its rows l / 4 and l / 4 + 8, and gets
// their products with the states 8 j + 2 (l % 4) and the next, in `sums[4 j]` to `sums[4 j + 3]`.
// The states are in shared memory, as [2, slab, 16] bytes.
#pragma once

#include "cuda/warp/team.cuh"

namespace specdec::cuda {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

#define SPECDEC_ON_HOPPER(...) __VA_ARGS__

#define SPECDEC_SUMS_4(i) "+r"(sums[i]), "+r"(sums[i + 1]), "+r"(sums[i + 2]), "+r"(sums[i + 3])
#define SPECDEC_SUMS_8(i) SPECDEC_SUMS_4(i), SPECDEC_SUMS_4(i + 4)
#define SPECDEC_SUMS_16(i) SPECDEC_SUMS_8(i), SPECDEC_SUMS_8(i + 8)
#define SPECDEC_SUMS_32(i) SPECDEC_SUMS_16(i), SPECDEC_SUMS_16(i + 16)
#define SPECDEC_TO_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define SPECDEC_TO_16 SPECDEC_TO_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define SPECDEC_TO_32 \
  SPECDEC_TO_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SPECDEC_TO_64                                                                 \
  SPECDEC_TO_32                                                                       \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47," \
  " %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SPECDEC_WGMMA(states, results, inputs, ...)                                               \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #states "k32.s32.s8.s8 {" results "}, " inputs \
               ", 1;"                                                                             \
               : __VA_ARGS__                                                                      \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor))

template <int kSlab, int kStates = kSlab>
SPECDEC_INLINE void multiply(int* sums, const uint32_t (&a)[4], uint32_t states) {
  // In units of 16 bytes: the address, the step to the next 16 columns, and that to the next 8
  // states.
  const uint64_t descriptor = uint64_t(8) << 32 | (kSlab << 16) + (states >> 4);
  if constexpr (kStates == 16) {
    SPECDEC_WGMMA(16, SPECDEC_TO_8, "{%8, %9, %10, %11}, %12", SPECDEC_SUMS_8(0));
  } else if constexpr (kStates == 32) {
    SPECDEC_WGMMA(32, SPECDEC_TO_16, "{%16, %17, %18, %19}, %20", SPECDEC_SUMS_16(0));
  } else if constexpr (kStates == 128) {
    SPECDEC_WGMMA(128, SPECDEC_TO_64, "{%64, %65, %66, %67}, %68", SPECDEC_SUMS_32(0),
                  SPECDEC_SUMS_32(32));
  } else {
    SPECDEC_WGMMA(64, SPECDEC_TO_32, "{%32, %33, %34, %35}, %36", SPECDEC_SUMS_32(0));
    if constexpr (kStates > 64) multiply<kSlab, kStates - 64>(sums + 32, a, states + 64 * 16);
  }
}

// Products run asynchronously, in groups that these two calls enclose.
SPECDEC_INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
SPECDEC_INLINE void end_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the last `kPending` groups. The sums may be read once none is pending.
template <int kPending, int kCount>
SPECDEC_INLINE void await_products(int (&sums)[kCount]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  if constexpr (kPending == 0) {
#pragma unroll
    for (int& sum : sums) asm volatile("" : "+r"(sum)::"memory");
  }
}

#else

#define SPECDEC_ON_HOPPER(...)

template <int kSlab>
SPECDEC_INLINE void multiply(int* sums, const uint32_t (&a)[4], uint32_t states) {
  const uint32_t own =
      states + (lane_id() / 8 % 2 * kSlab + lane_id() / 16 * 8 + lane_id() % 8) * 16;
#pragma unroll
  for (int first = 0; first < kSlab; first += 16) {
    uint32_t b[4];
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
                 : "r"(own + first * 16)
                 : "memory");
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int* d = sums + first / 2 + half * 4;
      asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7},"
          " {%8, %9}, {%0, %1, %2, %3};"
          : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
          : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * half]), "r"(b[2 * half + 1]));
    }
  }
}

SPECDEC_INLINE void begin_products() {}
SPECDEC_INLINE void end_products() {}

template <int kPending, int kCount>
SPECDEC_INLINE void await_products(int (&)[kCount]) {}

#endif

}  // namespace specdec::cuda
