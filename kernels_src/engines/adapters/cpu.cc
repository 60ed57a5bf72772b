#include "cpu/for_each_item.h"
#include "engines/adapters/args.h"

namespace specdec {

void run(const AdapterTask& any, int64_t items, const Launch&) {
  std::visit([&](const auto& task) { cpu::for_each_item(task, items); }, any);
}

}  // namespace specdec
