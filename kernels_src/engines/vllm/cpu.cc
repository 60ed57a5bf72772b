#include "engines/vllm/tasks.h"

#include "cpu/for_each_item.h"
#include "ops/verify/cpu.h"

namespace specdec {

void run(const VllmArgs& args, const Launch& launch) {
  const VllmArgs described = as_described(args);
  cpu::for_each_request(args, launch, [&](cpu::Workspace& work, int64_t item) {
    const auto settings_of = [&](int64_t slot) { return StoredSettings{args, item, slot}; };
    const auto request_in = [&](const VllmArgs& own) {
      return read_request<cpu::OneLane>(own, item, work.scratch.nodes, &work.passes.edits(),
                                        settings_of, settings_read(true, true));
    };
    work.verify(args, request_in(args));
    if (args.logprobs.is_wanted) work.describe(described, request_in(described));
  });
}

void run(const VllmCopy& task, int64_t items, const Launch&) { cpu::for_each_item(task, items); }

void run(const VllmCatchUp& task, int64_t items, const Launch&) { cpu::for_each_item(task, items); }

}  // namespace specdec
