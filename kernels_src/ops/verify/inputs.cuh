// How a verification kernel gets at its request, in the layout of the public API. An engine's
// layout specialises `Inputs` for its own arguments.
#pragma once

#include "cuda/passes/reader.cuh"
#include "ops/verify/args.h"

namespace specdec::cuda {

// The source of `SettingValues`, when each lane has loaded one setting.
template <class Traits>
struct LaneValues {
  static constexpr uint32_t kNames = settings_read(Traits::kFilters, Traits::kEdits);

  Number own;

  SPECDEC_INLINE static Setting own_setting(const VerifyArgs& args) {
    return args.settings[kNames >> lane_id() & 1 ? lane_id() : 0];
  }

  SPECDEC_INLINE float real(int name) const { return __shfl_sync(kAllLanes, own.real(), name); }
  SPECDEC_INLINE int64_t integer(int name) const {
    return __shfl_sync(kAllLanes, own.integer(), name);
  }
};

// Starts a node's list on its way. Some lanes take the lines of its ids, and some its
// probabilities.
SPECDEC_INLINE void prefetch_list(const VerifyArgs& args, int64_t slot, int node) {
  const int entry = lane_id() / 2 * 16;
  if (!args.has_lists() || node + 1 >= args.nodes || entry >= args.listed_probs.first.size) return;
  const Row probs = args.listed_probs.at(slot, node);
  prefetch_line(lane_id() % 2 ? probs.data + entry * probs.step
                              : args.list_at(slot, node).ids.at(0, entry).address);
}

template <class Traits, class Args>
struct Inputs {
  // By a reader. Waits for the inputs, and returns the rows of its team's first node.
  SPECDEC_INLINE static FirstRows first_rows(const Args& args, uint32_t index, int node) {
    const bool has_q =
        !Traits::kTakesTrees && Traits::kTakesQ && !args.slots.data && node + 1 < args.nodes;
    FirstRows rows{args.target.at(index, node).data,
                   has_q ? args.draft.at(index, node).data : nullptr,
                   args.allowed.at(index, node).data};
    wait_for_inputs(rows.p);
    let_next_kernel_start(args.releases_early);
    if (Traits::kEdits || Traits::kTakesLists) rows.slot = span_of(args, index).slot;
    if (Traits::kTakesLists) prefetch_list(args, rows.slot, node);
    if (!moves_rows(args)) return rows;
    const Span span = span_of(args, index);
    if (node >= span.rows) return {};
    return {rows.p + span.first_row * args.target.row_stride, rows.q,
            rows.allowed + span.first_row * args.allowed.row_stride, rows.slot};
  }

  // By a leader.
  SPECDEC_INLINE static Request fetch(const Args& args, uint32_t index, Node* nodes) {
    return fetch(args, index, nodes, [&](int64_t slot, bool is_spoiled, SettingValues& values) {
      if constexpr (Traits::kEdits)
        read_edits<WarpLanes>(args, slot, nodes, is_spoiled, values, shared_edits());
    });
  }

  // Each lane fetches one setting and one node, ahead of the readers' flood of loads.
  template <class WithEdits>
  SPECDEC_INLINE static Request fetch(const Args& args, uint32_t index, Node* nodes,
                                      WithEdits with_edits) {
    const Setting own_setting = LaneValues<Traits>::own_setting(args);
    const bool by_slot = own_setting.by_slot;
    const Cell setting_cell = own_setting.at(by_slot ? 0 : index);
    constexpr bool kTakesBoth = (Traits::kTakesTrees && Traits::kTakesChains) || Traits::kProposes;
    const bool is_tree = kTakesBoth ? args.parents.data != nullptr : Traits::kTakesTrees;
    const NodeCells node_cells(args, index, lane_id(), is_tree);
    wait_for_inputs(setting_cell.address, node_cells.token.address, node_cells.parent.address);
    Number setting = setting_cell.load();
    const Number token = node_cells.token.load(), parent = node_cells.parent.load();
    let_next_kernel_start(args.releases_early);
    const Span span = span_of(args, index);
    if (by_slot) setting = own_setting.at(span.slot).load();
    args.stop_tokens.of_row(span.slot).template prefetch<WarpLanes>(args.stop_count);
    const bool is_spoiled = Traits::kEdits && args.edit_tables.history.is_spoiled(span.slot);
    if (!Traits::kDrawsChildren) {
      if (lane_id() < args.nodes)
        fill_node(args, lane_id(), token.integer(), parent.integer(), nodes[lane_id()]);
      WarpLanes::each(args.nodes - kLanes, [&](int n) {
        read_node(args, index, kLanes + n, is_tree, nodes[kLanes + n]);
      });
    }
    if (Traits::kTakesMarks) read_marks<WarpLanes>(args, index, nodes);
    SettingValues values(LaneValues<Traits>{setting}, LaneValues<Traits>::kNames,
                         args.settings_are_sglangs);
    with_edits(span.slot, is_spoiled, values);
    return Request(args, index, span, values);
  }
};

}  // namespace specdec::cuda
