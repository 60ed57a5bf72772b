#include "abi/ops.h"
#include "ops/softmax/args.h"

namespace specdec {
namespace {

// How many leading axes of `logits` the temperature varies along.
int temperature_axes(const Argument& temperature, const Argument& logits) {
  if (!temperature.is_tensor()) return 0;
  const int leading = logits.rank() - 1;
  int axes = 0;
  while (axes < lesser(leading, temperature.rank()) &&
         temperature.size(axes) == logits.size(axes)) {
    ++axes;
  }
  bool valid = axes > 0 || temperature.rank() == 0 || leading == 0;
  for (int axis = axes; axis < temperature.rank(); ++axis) valid &= temperature.size(axis) == 1;
  if (!valid) {
    temperature.bad_shape("equal to the first dimensions of logits " + shape_text(logits.shape()));
  }
  return axes;
}

void merge_axes(const Argument& logits, const Argument& temperature, const Argument& out,
                SoftmaxArgs& args) {
  const int varying = temperature_axes(temperature, logits);
  for (int a = logits.rank() - 2; a >= 0; --a) {
    const SoftmaxArgs::Axis axis{logits.size(a), logits.stride(a), out.stride(a),
                                 a < varying ? temperature.stride(a) : 0};
    if (axis.size == 1) continue;
    if (args.axis_count > 0) {
      SoftmaxArgs::Axis& inner = args.axes[args.axis_count - 1];
      if (axis.in_stride == inner.size * inner.in_stride &&
          axis.out_stride == inner.size * inner.out_stride &&
          axis.temperature_stride == inner.size * inner.temperature_stride) {
        inner.size *= axis.size;
        continue;
      }
    }
    if (args.axis_count == SoftmaxArgs::kMaxAxes) {
      logits.bad_value("has more than " + std::to_string(SoftmaxArgs::kMaxAxes) +
                       " leading dimensions whose strides do not merge");
    }
    args.axes[args.axis_count++] = axis;
  }
  args.axis_count = greater(args.axis_count, 1);
}

void softmax(const fields::softmax& f) {
  const Argument &logits = f.logits, &temperature = f.temperature, &out = f.out;
  SoftmaxArgs args{};
  args.in = logits.row();
  args.rows = logits.shape().Product() / args.in.size;
  args.temperature = temperature.numbers(setting_row(kTemperature));
  args.temperature.stride = temperature.is_tensor();
  args.out_dtype = out.float_dtype();
  args.out = out.data();
  const auto shape = logits.shape(), out_shape = out.shape();
  if (!std::equal(shape.begin(), shape.end(), out_shape.begin(), out_shape.end())) {
    out.bad_shape(shape_text(shape));
  }
  merge_axes(logits, temperature, out, args);
  if (args.rows == 0) return;

  if (args.rows > kMaxRequests) logits.bad_value(too_many_rows());
  if (args.in.size > 1 && out.stride(-1) != out.width()) {
    out.bad_value("must be contiguous in its last dimension");
  }
  args.releases_early = f.in.releases_early();
  run(args, f.in.launch());
}

}  // namespace
}  // namespace specdec

SPECDEC_EXPORT(softmax)
