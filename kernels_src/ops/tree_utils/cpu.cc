#include "cpu/for_each_item.h"
#include "ops/tree_utils/args.h"

namespace specdec {

void run(const TreeTask& any, int64_t items, const Launch&) {
  std::visit([&](const auto& task) { cpu::for_each_item(task, items); }, any);
}

}  // namespace specdec
