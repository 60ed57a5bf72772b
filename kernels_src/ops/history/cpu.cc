#include "cpu/for_each_item.h"
#include "ops/history/args.h"

namespace specdec {

void run(const Extension& task, int64_t items, const Launch&) { cpu::for_each_item(task, items); }

}  // namespace specdec
