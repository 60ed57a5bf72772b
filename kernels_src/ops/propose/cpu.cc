#include "ops/verify/cpu.h"

#include "ops/propose/list_proposer.h"
#include "ops/propose/proposer.h"

namespace specdec {
namespace {

// Calls `action(passes, request, row, node)` for each row, which has `size` logits.
template <class Action>
void for_each_row(const ProposeArgs& args, int size, const Launch& launch, Action action) {
  const auto propose = [&](cpu::Workspace& work, int64_t item) {
    const int64_t index = item / args.rows, row = item % args.rows, node = args.node_of(index, row);
    const Span span = span_of(args, index);
    for (int n = 0; n < args.nodes; ++n)
      read_node(args, index, n, args.parents.data, work.scratch.nodes[n]);
    SettingValues values(StoredSettings{args, index, span.slot}, settings_read(true, true),
                         args.settings_are_sglangs);
    read_edits<cpu::OneLane>(args, span.slot, node, work.scratch.nodes,
                             args.edit_tables.history.is_spoiled(span.slot), values,
                             work.passes.edits());
    action(work.passes, Request(args, index, span, values), row, node);
  };
  cpu::share_out(args.requests * args.rows, size, launch, [&] {
    return [&, work = cpu::Workspace(args, launch.schedule)](int64_t item) mutable {
      propose(work, item);
    };
  });
}

}  // namespace

void run(const ProposeArgs& args, const Launch& launch) {
  const auto propose = [&](cpu::Passes& passes, const Request& request, int row, int64_t node) {
    ProposerScratch scratch;
    Proposer proposer(args, request, row, node, passes, scratch);
    proposer.read_row();
    proposer.write();
  };
  for_each_row(args, args.target.first.size, launch, propose);
}

void run(const ListProposeArgs& args, const Launch& launch) {
  const auto propose = [&](cpu::Passes& passes, const Request& request, int row, int64_t node) {
    ListScratch scratch;
    ListProposer<cpu::OneLane>::load(args, request.index, row, scratch);
    ListProposer<cpu::OneLane>(args, request, row, node, scratch).propose(&passes.edits());
  };
  for_each_row(args, args.given_logits.first.size, launch, propose);
}

}  // namespace specdec
