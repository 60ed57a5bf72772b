// The `Lanes` of rules/tree.h on the CPU, where one thread does the work of a warp.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

namespace specdec::cpu {

struct OneLane {
  template <class Test>
  static int first(int begin, int end, Test test) {
    for (int i = begin; i < end; ++i) {
      if (test(i)) return i;
    }
    return -1;
  }

  static bool any(bool own) { return own; }
  static int most(int own) { return own; }
  static float total(float own) { return own; }

  template <class Action>
  static void each(int count, Action action) {
    for (int i = 0; i < count; ++i) action(i);
  }

  template <class Key, class Action>
  static void each_in_order(int count, Key key, Action action) {
    each(count, [&](int i) {
      if (const int own = key(i); own >= 0) action(i, own);
    });
  }

  template <int, class Load, class Key, class Put>
  static void link(int first, int count, Load load, Key key, uint16_t* heads, Put put) {
    for (int i = count - 1; i >= 0; --i) {
      if (const int own = key(load(i)); own >= 0)
        put(first + i, std::exchange(heads[own], first + i));
    }
  }

  template <class Value>
  static int64_t sum(int count, Value value) {
    int64_t total = 0;
    each(count, [&](int i) { total += value(i); });
    return total;
  }

  template <class Speed>
  static int fastest(int count, Speed speed) {
    int winner = -1;
    float best = 0.f;
    each(count, [&](int i) {
      if (const float own = speed(i); own > best) winner = i, best = own;
    });
    return winner;
  }

  template <class Load, class Use>
  static void gather(int count, Load load, Use use) {
    each(count, [&](int i) { use(i, load(i)); });
  }

  static int add(int& place, int value) { return std::exchange(place, place + value); }
  static int exchange(int& place, int value) { return std::exchange(place, value); }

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
