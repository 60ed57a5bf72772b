#include "ops/verify/cpu.h"

#include "ops/propose/proposer.h"

namespace specdec {

void run(const ProposeArgs& args, const Launch& launch) {
  const auto propose = [&](cpu::Workspace& work, int64_t item) {
    const int64_t index = item / args.rows, row = item % args.rows, node = args.node_of(index, row);
    const Span span = span_of(args, index);
    for (int n = 0; n < args.nodes; ++n)
      read_node(args, index, n, args.parents.data, work.scratch.nodes[n]);
    SettingValues values(StoredSettings{args, index, span.slot}, settings_read(true, true));
    read_edits<cpu::OneLane>(args, span.slot, node, work.scratch.nodes,
                             args.edit_tables.history.is_spoiled(span.slot), values,
                             work.passes.edits());
    const Request request(args, index, span, values);
    ProposerScratch scratch;
    Proposer proposer(args, request, row, node, work.passes, scratch);
    proposer.read_row();
    proposer.write();
  };
  cpu::share_out(args.requests * args.rows, args.target.first.size, launch, [&] {
    return [&, work = cpu::Workspace(args, launch.schedule)](int64_t item) mutable {
      propose(work, item);
    };
  });
}

}  // namespace specdec
