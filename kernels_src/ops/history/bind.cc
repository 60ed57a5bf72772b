#include "ffi/task_call.h"
#include "ops/history/args.h"

namespace specdec {
namespace {

// specdec_jit has checked the slot, and made the counts.
void start(PackedArgs values) {
  TaskCall call(values, "the counts");
  const int64_t slot = call.next_as<int64_t>(), output_length = call.next_as<int64_t>();
  const History table = call.next_written("the history").history();
  call.apply(Start{reinterpret_cast<const int32_t*>(call.main.data()),
                   int(call.main.size(1)) - 3,
                   output_length,
                   {table.tiles + slot * table.tile_count, table.tile_count}},
             table.tile_count);
}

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

SPECDEC_EXPORT(start)
SPECDEC_EXPORT(extend)
