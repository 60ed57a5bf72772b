#include "abi/ops.h"
#include "ops/head/args.h"
#include "ops/head/spread.h"

namespace specdec {
namespace {

using namespace head;

// The weight is kept by reference, so it may have been replaced since the copy was made.
PackArgs read_head(const fields::Head& f) {
  const int size = f.size.as<int>(), width = f.width.as<int>();
  if (f.weight.rank() != 2 || f.weight.size(0) < size || f.weight.size(1) != width)
    f.weight.bad_value("has changed its shape, so make a new DraftHead");
  if (f.bias.is_given()) f.bias.expect_shape({f.weight.size(0)});
  const Copy copy{size,
                  int(f.fields.size(0)),
                  int(f.fields.size(1)) * kSpanColumns,
                  f.fields.pointer<uint8_t>(),
                  f.terms.pointer<Terms>(),
                  f.statistics.pointer<Run>()};
  const auto real = [](const Argument& number) { return number.reals().at(0).load().real(); };
  return {copy,
          {{f.weight.row(), f.weight.stride(0)},
           f.bias.is_given() ? f.bias.row() : Row{},
           real(f.scale),
           real(f.softcap)}};
}

Lists read_lists(const fields::HeadLists& f) {
  const int keep = f.keep.as<int>();
  return {greater(keep, kLeastRescored), keep, f.out_ids.pointer(), f.out_logits.pointer<float>(),
          f.first_token.as<int>()};
}

void pack_head(const fields::pack_head& f) { run(read_head(f.head), f.in.launch()); }

// specdec_jit has checked the shape of the states, and made the outputs and the scratch memory.
void apply_head(const fields::apply_head& f) {
  const auto [copy, weights] = read_head(f.head);
  const int64_t rows = f.hidden_states.size(0), padded = rows + kLargestSlab;
  HeadArgs args{copy,
                weights,
                {f.hidden_states.row(), f.hidden_states.stride(0)},
                rows,
                read_lists(f.lists),
                f.out_findings.pointer<Finding>()};
  char* next = f.scratch.data();
  const auto take = [&](auto*& part, int64_t count) {
    part = reinterpret_cast<std::remove_reference_t<decltype(part)>>(next);
    next += count * sizeof(*part);
  };
  take(args.scores, rows * copy.tiles * kTileTokens), take(args.widened, rows * copy.columns);
  take(args.rounded, padded * copy.columns), take(args.terms, padded);
  take(args.tile_depths, rows * copy.tiles);
  f.scratch.expect_shape({next - f.scratch.data()});
  if (rows > 0) run(args, f.in.launch());
}

void merge_findings(const fields::merge_findings& f) {
  const MergeArgs args{f.findings.pointer<Finding>(), int(f.findings.size(0)), f.findings.size(1),
                       read_lists(f.lists)};
  if (args.rows > 0) run(args, f.in.launch());
}

void spread_lists(const fields::spread_lists& f) {
  const Spread task{f.lists.pointer(),
                    int(f.lists.size(0)),
                    int(f.lists.size(3)),
                    f.lists.size(2),
                    {f.out.row(), f.out.stride(0)}};
  f.in.apply(task, task.rows * task.pieces());
}

}  // namespace
}  // namespace specdec

SPECDEC_EXPORT(pack_head)
SPECDEC_EXPORT(apply_head)
SPECDEC_EXPORT(merge_findings)
SPECDEC_EXPORT(spread_lists)
