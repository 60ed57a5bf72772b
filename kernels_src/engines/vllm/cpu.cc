#include "engines/vllm/args.h"

#include "cpu/for_each_item.h"
#include "ops/verify/cpu.h"

namespace specdec {

void run(const VllmArgs& args, const Launch& launch) {
  cpu::for_each_request(args, launch, [&](cpu::Workspace& work, int64_t item) {
    const auto settings_of = [&](int64_t slot) { return StoredSettings{args, item, slot}; };
    work.verify(args, read_request<cpu::OneLane>(args, item, work.scratch.nodes, settings_of,
                                                 settings_read(true, false)));
  });
}

void run(const VllmCopy& copy, int64_t items, const Launch&) { cpu::for_each_item(copy, items); }

}  // namespace specdec
