// The callers' tensors as the kernels see them: plain pointers, with strides in bytes.
#pragma once

#include "core/row.h"

namespace specdec {

// A 32-bit or 64-bit number, as it is stored.
struct Number {
  uint32_t low, high;
  bool wide;

  SPECDEC_INLINE uint64_t bits() const { return uint64_t(high) << 32 | low; }
  SPECDEC_INLINE int64_t integer() const { return wide ? int64_t(bits()) : int32_t(low); }
  SPECDEC_INLINE float real() const {
    return wide ? float(bit_cast<double>(bits())) : bit_cast<float>(low);
  }
};

// Where a number is. Finding it, loading it and decoding it are three steps, so that a GPU thread
// can do the first before its inputs are ready, and have several loads in flight.
struct Cell {
  const char* address;  // null for a constant
  Number number;

  SPECDEC_INLINE Number load() const {
    const uint32_t* words = reinterpret_cast<const uint32_t*>(address);
    Number loaded = number;
    if (words) loaded.low = words[0];
    if (words && number.wide) loaded.high = words[1];
    return loaded;
  }
};

// A number for each request: a tensor, or one wide constant with null data and no stride.
struct Setting {
  const char* data;
  int64_t stride;
  uint64_t constant;
  bool wide;
  bool by_slot;  // it has an entry for each slot instead

  SPECDEC_INLINE Cell at(int64_t index) const {
    return {data + index * stride, {uint32_t(constant), uint32_t(constant >> 32), wide}};
  }
};

// A [requests, columns] tensor of int32 or int64.
struct Ids {
  const char* data;
  int64_t stride, step;
  bool wide;

  SPECDEC_INLINE Cell at(int64_t request, int64_t column) const {
    return {data + request * stride + column * step, {0, 0, wide}};
  }

  // The same tensor from that request on.
  SPECDEC_INLINE Ids of_row(int64_t request) const {
    return {data + request * stride, stride, step, wide};
  }

  SPECDEC_INLINE int64_t get(int64_t request, int64_t column) const {
    return at(request, column).load().integer();
  }

  // For a long row 0, which is about to be read a few entries at a time.
  template <class Lanes>
  SPECDEC_INLINE void prefetch(int count) const {
    constexpr int kLine = 16;  // entries
    Lanes::each(count / kLine, [&](int i) { prefetch_line(at(0, i * kLine).address); });
  }

  SPECDEC_INLINE void set(int64_t request, int64_t column, int64_t value) const {
    char* cell = const_cast<char*>(at(request, column).address);
    if (wide) *reinterpret_cast<int64_t*>(cell) = value;
    if (!wide) *reinterpret_cast<int32_t*>(cell) = int32_t(value);
  }
};

// A [requests, rows, vocabulary] tensor.
struct Rows {
  Row first;
  int64_t request_stride, row_stride;

  SPECDEC_INLINE Row at(int64_t request, int64_t row) const {
    Row found = first;
    found.data += request * request_stride + row * row_stride;
    return found;
  }
};

// A [requests] or [requests, columns] output. One that the caller left out is not written.
template <class T>
struct Output {
  char* data;
  int64_t stride, step;

  SPECDEC_INLINE T* at(int64_t request, int column) const {
    return reinterpret_cast<T*>(data + request * stride + column * step);
  }

  SPECDEC_INLINE void put(int64_t request, int column, T value) const {
    if (data) *at(request, column) = value;
  }
};

// A [requests, columns, entries] output.
template <class T>
struct ListOutput {
  char* data;
  int64_t stride, step, entry_step;

  SPECDEC_INLINE T* at(int64_t request, int column, int entry) const {
    return reinterpret_cast<T*>(data + request * stride + column * step + entry * entry_step);
  }

  SPECDEC_INLINE void put(int64_t request, int column, int entry, T value) const {
    *at(request, column, entry) = value;
  }
};

// A [requests, columns, entries] tensor of int32 or int64.
struct IdLists {
  Ids entries;  // of column 0
  int64_t step;

  // Its row 0 is that list.
  SPECDEC_INLINE Ids at(int64_t request, int column) const {
    Ids own = entries.of_row(request);
    own.data += column * step;
    return own;
  }

  SPECDEC_INLINE void put(int64_t request, int column, int entry, int value) const {
    at(request, column).set(0, entry, value);
  }
};

}  // namespace specdec
