#include "cpu/for_each_item.h"
#include "ops/drawn/args.h"

namespace specdec {

void run(const DrawnTask& any, int64_t items, const Launch&) {
  std::visit([&](const auto& task) { cpu::for_each_item(task, items); }, any);
}

}  // namespace specdec
