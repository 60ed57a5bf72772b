#include "cpu/for_each_item.h"
#include "ops/history/args.h"

namespace specdec {
namespace {

void run_task(const Start& task, int64_t items) { cpu::for_each_item(task, items); }

// One thread takes the rows in order, so none has to search for the others that share its slot.
void run_task(const Extension& task, int64_t items) {
  if (!task.slots.data) return cpu::for_each_item(task, items);
  for (int64_t row = 0; row < items; ++row) {
    Extension own = task;
    own.tokens = task.tokens.of_row(row), own.slots = task.slots.of_row(row);
    own.rows = 1, own.status = task.status + row;
    cpu::for_each_item(own, 1);
  }
}

}  // namespace

void run(const HistoryTask& any, int64_t items, const Launch&) {
  std::visit([&](const auto& task) { run_task(task, items); }, any);
}

}  // namespace specdec
