// The few things that the host compiler and nvcc spell differently.
#pragma once

#include <float.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define SPECDEC_INLINE __device__ __forceinline__
#define SPECDEC_ANYWHERE __host__ __device__ __forceinline__
#define SPECDEC_UNROLL _Pragma("unroll")
#define SPECDEC_NO_UNROLL _Pragma("unroll 1")
#else
#define SPECDEC_INLINE inline
#define SPECDEC_ANYWHERE inline
#define SPECDEC_UNROLL
#define SPECDEC_NO_UNROLL
#endif

#define SPECDEC_RARELY(condition) __builtin_expect(bool(condition), 0)

namespace specdec {

constexpr float kLn2 = 0.69314718056f, kLog2E = 1.44269504089f;

template <class To, class From>
SPECDEC_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class T>
SPECDEC_ANYWHERE T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
SPECDEC_INLINE T greater(T a, T b) {
  return a < b ? b : a;
}

// No assembly here works in place ("+f"): ptxas 13.0 can drop the computation of such an operand.

// 2^x, good to 2 ulp, exactly 1 at 0, and 0 below 2^-126.
SPECDEC_INLINE float power_of_two(float x) {
#ifdef __CUDACC__
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
#else
  // No branch and no call, so that loops vectorise. The polynomial is a fit to 2^f on [-0.5, 0.5].
  constexpr float kCoefficients[] = {0.000153707057f, 0.00133998483f, 0.00961837325f,
                                     0.0555032904f,   0.240226485f,   0.693147206f};
  constexpr float kRounder = 0x1.8p23f + 127;  // adding it leaves a biased exponent in the low bits
  const float bounded = lesser(x, 128.f), rounded = bounded + kRounder;
  const float f = bounded - (rounded - kRounder);
  const auto& c = kCoefficients;
  const float square = f * f;  // Estrin's scheme has shorter chains of latency than Horner's
  const float y =
      (((c[0] * f + c[1]) * square + (c[2] * f + c[3])) * square + (c[4] * f + c[5])) * f + 1.f;
  return x < -126.f ? 0.f : y * bit_cast<float>(bit_cast<uint32_t>(rounded) << 23);
#endif
}

SPECDEC_INLINE float log_of_two(float x) {
#ifdef __CUDACC__
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
#else
  return log2f(x);
#endif
}

// 1 / x to 1 ulp, for x in [2^-126, 2^126].
SPECDEC_INLINE float reciprocal(float x) {
#ifdef __CUDACC__
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
#else
  return 1.f / x;
#endif
}

// 1 / x, rounded correctly.
SPECDEC_INLINE float exact_reciprocal(float x) {
#ifdef __CUDACC__
  return __frcp_rn(x);
#else
  return 1.f / x;
#endif
}

// The larger of two values, or NaN if either is, so that a row's maximum reveals a broken row.
SPECDEC_INLINE float max_or_nan(float a, float b) {
#ifdef __CUDACC__
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
#else
  return a != a || a > b ? a : b;
#endif
}

// Maps the bits of floats to ints of the same order, and back.
SPECDEC_INLINE int flip_negative(int bits) { return bits ^ (bits >> 31 & 0x7fffffff); }

// The next larger float.
SPECDEC_INLINE float next_above(float value) {
  return bit_cast<float>(flip_negative(flip_negative(bit_cast<int>(value + 0.f)) + 1));
}

SPECDEC_INLINE int bit_length(uint32_t value) {
#ifdef __CUDACC__
  return 32 - __clz(value);
#else
  return value ? 32 - __builtin_clz(value) : 0;
#endif
}

// Starts the line with this address of global memory on its way into a GPU's first cache.
SPECDEC_INLINE void prefetch_line([[maybe_unused]] const void* address) {
#ifdef __CUDACC__
  asm volatile("prefetch.global.L1 [%0];" ::"l"(__cvta_generic_to_global(address)));
#endif
}

// How many it takes to number `count` things, which is a power of two.
SPECDEC_ANYWHERE constexpr int bits_of(int count) { return count > 1 ? 1 + bits_of(count / 2) : 0; }

struct Product {
  uint32_t low, high;
};

// Written with 64-bit ints, this compiles to a needless addition on a GPU.
SPECDEC_INLINE Product multiply(uint32_t a, uint32_t b) {
#ifdef __CUDACC__
  Product p;
  asm("{ .reg .b64 t; mul.wide.u32 t, %2, %3; mov.b64 {%0, %1}, t; }"
      : "=r"(p.low), "=r"(p.high)
      : "r"(b), "r"(a));
  return p;
#else
  return {a * b, uint32_t(uint64_t(a) * b >> 32)};
#endif
}

SPECDEC_INLINE bool is_finite(float x) { return fabsf(x) < INFINITY; }

SPECDEC_INLINE float from_half(uint16_t bits) {
#ifdef __CUDACC__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
#else
  const uint32_t size = bits & 0x7fff;
  const uint32_t normal = (size << 13) + ((size >= 0x7c00 ? 224u : 112u) << 23);
  const uint32_t wide = size < 0x400 ? bit_cast<uint32_t>(int(size) * 0x1p-24f) : normal;
  return bit_cast<float>(wide | uint32_t(bits >> 15) << 31);
#endif
}

}  // namespace specdec
