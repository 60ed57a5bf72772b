#include "engines/vllm/tasks.h"

#include "cpu/for_each_item.h"
#include "ops/verify/cpu.h"

namespace specdec {

void run(const VllmArgs& args, const Launch& launch) {
  cpu::verify_all(args, launch, [&](cpu::Workspace& work, int64_t item) {
    const auto settings_of = [&](int64_t slot) { return StoredSettings{args, item, slot}; };
    return read_request<cpu::OneLane>(args, item, work.scratch.nodes, &work.passes.edits(),
                                      settings_of, settings_read(true, true));
  });
}

void run(const VllmTask& any, int64_t items, const Launch&) {
  std::visit([&](const auto& task) { cpu::for_each_item(task, items); }, any);
}

}  // namespace specdec
