// The `Lanes` of rules/tree.h on the CPU, where one thread does the work of a warp.
#pragma once

#include <cstdint>

namespace specdec::cpu {

struct OneLane {
  template <class Test>
  static int first(int begin, int end, Test test) {
    for (int i = begin; i < end; ++i) {
      if (test(i)) return i;
    }
    return -1;
  }

  template <class Action>
  static void each(int count, Action action) {
    for (int i = 0; i < count; ++i) action(i);
  }

  template <class Value>
  static int64_t sum(int count, Value value) {
    int64_t total = 0;
    each(count, [&](int i) { total += value(i); });
    return total;
  }

  template <class Value, class Put>
  static void scan(int count, Value value, Put put) {
    int64_t total = 0;
    each(count, [&](int i) { put(i, total += value(i)); });
  }

  template <class T>
  static void store(T& place, const T& value) {
    place = value;
  }
};

}  // namespace specdec::cpu
