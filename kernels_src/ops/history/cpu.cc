#include "cpu/for_each_item.h"
#include "ops/history/args.h"

namespace specdec {

void run(const HistoryTask& any, int64_t items, const Launch&) {
  std::visit([&](const auto& task) { cpu::for_each_item(task, items); }, any);
}

}  // namespace specdec
