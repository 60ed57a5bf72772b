#include "ffi/task_call.h"
#include "ops/history/args.h"

namespace specdec {
namespace {

// specdec_jit has checked the shape of the tokens, from which it made the status.
void extend(PackedArgs values) {
  TaskCall call(values, "tokens");
  const Argument &tokens = call.main, slots = call.next("slots");
  const int size = call.next_as<int>();
  const Argument table = call.next_written("the history");
  const int64_t rows = tokens.size(0), slot_count = table.size(0);
  if (slots.is_given()) slots.expect_shape({rows});
  if (!slots.is_given() && rows != slot_count)
    tokens.bad_shape("[" + std::to_string(slot_count) + ", columns], a row per slot");
  call.apply(Extension{tokens.ids(), slots.is_given() ? slots.ids() : Ids{}, int(rows),
                       tokens.rank() == 1 ? 1 : int(tokens.size(1)), slot_count, size,
                       table.history(), call.own()},
             rows);
}

}  // namespace
}  // namespace specdec

SPECDEC_EXPORT(extend)
