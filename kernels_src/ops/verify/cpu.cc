#include "ops/verify/cpu.h"

#include "core/launch.h"
#include "ops/draft/children.h"

namespace specdec {

void run(const VerifyArgs& args, const Launch& launch) {
  const auto read_request = [&](cpu::Workspace& work, int64_t index) {
    const Span span = span_of(args, index);
    SettingValues values(StoredSettings{args, index, span.slot}, settings_read(true, true),
                         args.settings_are_sglangs);
    read_edits<cpu::OneLane>(args, span.slot, work.scratch.nodes,
                             args.edit_tables.history.is_spoiled(span.slot), values,
                             work.passes.edits());
    return Request(args, index, span, values);
  };
  if (args.children) {
    return cpu::for_each_request(args, launch, [&](cpu::Workspace& work, int64_t index) {
      const Request request = read_request(work, index);
      for (int row = 0; row < args.nodes; ++row)
        draw_children(args, request, row, work.passes, work.scratch.nodes);
    });
  }
  cpu::verify_all(args, launch, [&](cpu::Workspace& work, int64_t index) {
    for (int n = 0; n < args.nodes; ++n)
      read_node(args, index, n, args.parents.data, work.scratch.nodes[n]);
    read_marks<cpu::OneLane>(args, index, work.scratch.nodes);
    return read_request(work, index);
  });
}

}  // namespace specdec
