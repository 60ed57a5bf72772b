// What the 32 lanes of a warp do together.
#pragma once

#include "core/row.h"

namespace specdec::cuda {

constexpr uint32_t kAllLanes = ~0u;

SPECDEC_INLINE int lane_id() { return threadIdx.x % kLanes; }

// Returns the value, but hides it from the optimiser, which would otherwise hoist what is computed
// from it out of a loop and then spill that.
SPECDEC_INLINE int pinned_here(int value) {
  int same;
  asm volatile("mov.b32 %0, %1;" : "=r"(same) : "r"(value));
  return same;
}

// For code that runs once or twice, inside a long loop.
SPECDEC_INLINE int lane_here() { return pinned_here(lane_id()); }

// The broadcast tells the compiler that the value is the same in all lanes.
SPECDEC_INLINE int warp_id() { return __shfl_sync(kAllLanes, threadIdx.x / kLanes, 0); }

// The same for any value. A branch on one that might differ between lanes costs the code under it
// the uniform registers, and a test for divergence at each of its shuffles.
SPECDEC_INLINE float uniform(float value) {
  return __uint_as_float(__reduce_or_sync(kAllLanes, __float_as_uint(value)));
}

SPECDEC_INLINE int uniform(int value) { return __reduce_or_sync(kAllLanes, value); }

// The NaN of `max_or_nan` counts as the largest.
SPECDEC_INLINE float warp_max(float value) {
  const int key = __reduce_max_sync(kAllLanes, flip_negative(__float_as_int(value)));
  return __int_as_float(flip_negative(key));
}

// A butterfly: every lane adds the same numbers in the same order.
template <class T>
SPECDEC_INLINE T warp_sum(T value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

SPECDEC_INLINE int warp_sum(int value) { return __reduce_add_sync(kAllLanes, value); }

// The sum over this lane and all lower ones.
template <class T>
SPECDEC_INLINE T sum_through_lane(T value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const T lower = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_id() >= distance) value += lower;
  }
  return value;
}

// The lowest lane of the highest speed. Speeds are not negative.
SPECDEC_INLINE int fastest_lane(float speed) {
  const int own = __float_as_int(speed);
  return __ffs(__ballot_sync(kAllLanes, own == __reduce_max_sync(kAllLanes, own))) - 1;
}

// The argmax of the speeds in a race (see core/noise.h), first within a lane and then across them.
struct ArgMax {
  float speed = 0.f;
  int index = -1;

  SPECDEC_INLINE void enter(int other, float other_speed) {
    index = other_speed > speed ? other : index;
    speed = fmaxf(speed, other_speed);
  }

  // The lowest index of the highest speed in any lane, or -1 if all speeds were 0.
  SPECDEC_INLINE int warp_winner() const {
    const int own = __float_as_int(speed), best = __reduce_max_sync(kAllLanes, own);
    return __reduce_min_sync(kAllLanes, own == best ? index : INT32_MAX);
  }
};

// The `Lanes` of rules/tree.h.
struct WarpLanes {
  template <class Test>
  SPECDEC_INLINE static int first(int begin, int end, Test test) {
#pragma unroll 1
    for (; begin < end; begin += kLanes) {
      const int i = begin + lane_here();
      const uint32_t passed = __ballot_sync(kAllLanes, i < end && test(i));
      if (passed) return begin + __ffs(passed) - 1;
    }
    return -1;
  }

  SPECDEC_INLINE static bool any(bool own) { return __any_sync(kAllLanes, own); }
  SPECDEC_INLINE static int most(int own) { return __reduce_max_sync(kAllLanes, own); }
  SPECDEC_INLINE static float total(float own) { return uniform(warp_sum(own)); }

  template <class Action>
  SPECDEC_INLINE static void each(int count, Action action) {
    // The loop seldom runs twice, so unrolling it would gain nothing.
#pragma unroll 1
    for (int i = lane_id(); i < count; i += kLanes) action(pinned_here(i));
    __syncwarp();
  }

  template <class Key, class Action>
  SPECDEC_INLINE static void each_in_order(int count, Key key, Action action) {
#pragma unroll 1
    for (int first = 0; first < count; first += kLanes) {
      const int i = first + lane_here(), own = i < count ? key(i) : -1;
      if (!__any_sync(kAllLanes, own >= 0)) continue;
      const uint32_t earlier = __match_any_sync(kAllLanes, own) & (1u << lane_here()) - 1;
      const int turn = own >= 0 ? __popc(earlier) : -1, last = __reduce_max_sync(kAllLanes, turn);
#pragma unroll 1
      for (int now = 0; now <= last; ++now) {
        if (turn == now) action(i, own);
        __syncwarp();
      }
    }
  }

  // `heads` is in shared memory. The next lanes' loads are in flight while these are linked.
  template <int kKeyBits, class Load, class Key, class Put>
  SPECDEC_INLINE static void link(int first, int count, Load load, Key key, uint16_t* heads,
                                  Put put) {
    if (count <= 0) return;
    const int lane = lane_here();
    auto ahead = load(max(count - kLanes + lane, 0));
#pragma unroll 1
    for (int end = count; end > 0; end -= kLanes) {
      const int i = end - kLanes + lane, own = i >= 0 ? key(ahead) : -1;
      if (end > kLanes) ahead = load(max(i - kLanes, 0));
      const uint32_t keyed = __ballot_sync(kAllLanes, own >= 0);
      if (!keyed) continue;
      const uint32_t alike = lanes_alike<kKeyBits>(own, keyed), later = alike >> lane >> 1;
      const int next = later ? first + i + __ffs(later) : heads[max(own, 0)];
      __syncwarp();
      if (own >= 0) put(first + i, next);
      if (own >= 0 && __ffs(alike) - 1 == lane) heads[own] = first + i;
      __syncwarp();
    }
  }

  template <class Value>
  SPECDEC_INLINE static int64_t sum(int count, Value value) {
    int64_t total = 0;
    each(count, [&](int i) { total += value(i); });
    return warp_sum(total);
  }

  template <class Speed>
  SPECDEC_INLINE static int fastest(int count, Speed speed) {
    ArgMax best;
    each(count, [&](int i) { best.enter(i, speed(i)); });
    return best.warp_winner();
  }

  template <class Load, class Use>
  SPECDEC_INLINE static void gather(int count, Load load, Use use) {
#pragma unroll 1
    for (int first = 0; first < count; first += 2 * kLanes) {
      const int i = first + lane_here();
      const auto own = load(min(i, count - 1)), next = load(min(i + kLanes, count - 1));
      if (i < count) use(i, own);
      if (i + kLanes < count) use(i + kLanes, next);
    }
    __syncwarp();
  }

  SPECDEC_INLINE static int add(int& place, int value) {
    __threadfence();
    const int before = atomicAdd(&place, value);
    __threadfence();
    return before;
  }

  SPECDEC_INLINE static int exchange(int& place, int value) { return atomicExch(&place, value); }

  template <class Value, class Put>
  SPECDEC_INLINE static void scan(int count, Value value, Put put) {
    int64_t before = 0;
#pragma unroll 1
    for (int first = 0; first < count; first += kLanes) {
      const int i = first + lane_id();
      const int64_t total = sum_through_lane<int64_t>(i < count ? value(i) : 0);
      if (i < count) put(i, before + total);
      before += __shfl_sync(kAllLanes, total, kLanes - 1);
    }
    __syncwarp();
  }

  template <class T>
  SPECDEC_INLINE static void store(T& place, const T& value) {
    __syncwarp();
    if (lane_id() == 0) place = value;
    __syncwarp();
  }

 private:
  // Those of `lanes` that hold the same key. `match.any` takes a turn for each distinct one.
  template <int kBits>
  SPECDEC_INLINE static uint32_t lanes_alike(int key, uint32_t lanes) {
#pragma unroll
    for (int bit = 0; bit < kBits; ++bit) {
      const bool is_set = key >> bit & 1;
      lanes &= __ballot_sync(kAllLanes, is_set) ^ (is_set ? 0 : kAllLanes);
    }
    return lanes;
  }
};

}  // namespace specdec::cuda
