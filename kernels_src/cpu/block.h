// The `Block` of cuda/warp/block.cuh on the CPU, where one thread does its work in the same order.
#pragma once

#include "core/row.h"
#include "core/sums.h"

namespace specdec::cpu {

// Adds up a power of two of values, as a warp's butterfly of shuffles does.
template <class T>
T butterfly_sum(T* values, int count) {
  for (int distance = count / 2; distance > 0; distance /= 2) {
    for (int i = 0; i < distance; ++i) values[i] = values[i] + values[i + distance];
  }
  return values[0];
}

template <int kThreads>
struct Block {
  template <class Action>
  static void each(int count, Action action) {
    for (int i = 0; i < count; ++i) action(i);
  }

  template <class Value>
  static Sums sums(int count, Value value) {
    Sums of_threads[kThreads] = {}, of_warps[kThreads / kLanes];
    each(count, [&](int i) { of_threads[i % kThreads] = of_threads[i % kThreads] + value(i); });
    each(kThreads / kLanes,
         [&](int warp) { of_warps[warp] = butterfly_sum(of_threads + warp * kLanes, kLanes); });
    return butterfly_sum(of_warps, kThreads / kLanes);
  }

  template <class Value>
  static float largest(int count, Value value) {
    float most = 0.f;
    each(count, [&](int i) { most = greater(most, value(i)); });
    return most;
  }
};

}  // namespace specdec::cpu
