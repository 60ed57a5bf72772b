// The arguments of a softmax, and one row's share of them.
#pragma once

#include "core/launch.h"
#include "core/views.h"

namespace specdec {

struct SoftmaxArgs {
  static constexpr int kMaxAxes = 6;

  // A leading dimension, or several that merge into one.
  struct Axis {
    int64_t size, in_stride, out_stride, temperature_stride;
  };

  int64_t rows;
  Row in;
  char* out;  // the tokens of a row are adjacent
  Dtype out_dtype;
  bool releases_early;  // the next kernel, on a GPU
  Setting temperature;  // indexed by byte
  int axis_count;       // at least 1
  Axis axes[kMaxAxes];  // innermost first
};

struct SoftmaxRow {
  Row in;
  char* out;
  int64_t temperature_at = 0;

  SPECDEC_INLINE SoftmaxRow(const SoftmaxArgs& args, uint32_t row) : in(args.in), out(args.out) {
    SPECDEC_NO_UNROLL
    for (int a = 0; a < args.axis_count; ++a) {
      const SoftmaxArgs::Axis& axis = args.axes[a];
      uint32_t index = row;
      if (a + 1 < args.axis_count) {
        row /= uint32_t(axis.size);
        index -= row * uint32_t(axis.size);
      }
      in.data += index * axis.in_stride;
      out += index * axis.out_stride;
      temperature_at += index * axis.temperature_stride;
    }
  }
};

void run(const SoftmaxArgs& args, const Launch& launch);

}  // namespace specdec
