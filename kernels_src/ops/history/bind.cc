#include "abi/ops.h"
#include "ops/history/args.h"

namespace specdec {
namespace {

// specdec_jit has checked the slot.
void start_history(const fields::start_history& f) {
  const History table = f.history.history();
  f.in.apply(Start{f.counts.pointer(),
                   int(f.counts.size(1)) - 3,
                   f.output_length.as<int64_t>(),
                   {table.tiles + f.slot.as<int64_t>() * table.tile_count, table.tile_count}},
             table.tile_count);
}

// specdec_jit has checked the shape of the tokens, from which it made the status.
void extend_history(const fields::extend_history& f) {
  const int64_t rows = f.tokens.size(0), slot_count = f.history.size(0);
  if (f.slots.is_given()) f.slots.expect_shape({rows});
  if (!f.slots.is_given() && rows != slot_count)
    f.tokens.bad_shape("[" + std::to_string(slot_count) + ", columns], a row per slot");
  f.in.apply(Extension{f.tokens.ids(), f.slots.ids_or_null(), int(rows),
                       f.tokens.rank() == 1 ? 1 : int(f.tokens.size(1)), slot_count,
                       f.vocabulary_size.as<int>(), f.history.history(), f.status.pointer()},
             rows);
}

}  // namespace
}  // namespace specdec

SPECDEC_EXPORT(start_history)
SPECDEC_EXPORT(extend_history)
