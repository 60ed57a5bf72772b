#include "cpu/for_each_item.h"
#include "engines/sglang/args.h"

namespace specdec {

void run(const SglangTask& any, int64_t items, const Launch&) {
  std::visit([&](const auto& task) { cpu::for_each_item(task, items); }, any);
}

}  // namespace specdec
