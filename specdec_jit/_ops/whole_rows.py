"""`propose(keep=0)`: draws from whole rows, and keeps those as their q."""

import torch

from .._launch.checks import MAX_NODES, expect_int, expect_vocabulary
from .._launch.export import Export, Fields
from .._launch.gate import expect_dtype, expect_ids, expect_logits, expect_main
from .._types.probs import DenseProbs
from .draft import DRAW

_KEEP = Export("drawn", "keep_rows")
_OF_THE_DRAW = "seed", "offset", "draft_invariant"
_OF_THE_CALL = "slots", "temperature", "drafting", *_OF_THE_DRAW


def draw_from_rows(call: Fields, out: DenseProbs | None, pdl: object) -> DenseProbs:
    """Fill in the `out_drafts` of these fields of `propose`, and return their q."""
    logits, drafts, count = call["draft_logits"], call["out_drafts"], call["children"]
    rows = _by_target_ids(expect_logits("draft_logits", logits), call)
    q = out
    if q is None:
        log_weights = torch.empty(rows.shape, dtype=torch.float32, device=rows.device)
        q = DenseProbs(log_weights, drafts.new_empty(*rows.shape[:-1], 1 + count))
    kept = q
    if rows.dim() == 2:
        rows = rows[:, None]
        if out is None and q.drawn is not None:
            kept = DenseProbs(q.log_weights[:, None], q.drawn[:, None])
    stored = None if out is None else expect_main("out.log_weights", out.log_weights).shape[1:2]
    nodes = _each_node(call["node"], rows, logits.dim() == 3, stored)

    fields = {"temperature": 1.0} | {name: call[name] for name in _OF_THE_CALL if name in call}
    fields |= {"draft_logits": rows, "nodes": nodes}
    DRAW.launch(fields | {"count": count, "out": drafts.view(-1, count)}, pdl, writes_ours=True)
    fields = {name: value for name, value in fields.items() if name not in _OF_THE_DRAW}
    fields |= {"is_store": out is not None, "drafts": drafts.view(*rows.shape[:2], count)}
    fields |= {"out_log_weights": kept.log_weights, "out_drawn": kept.drawn}
    _KEEP.launch(fields, pdl, writes_ours=out is None)
    return q


def _by_target_ids(rows: torch.Tensor, call: Fields) -> torch.Tensor:
    """Apply the draft vocabulary and the bitmask, if the call has them."""
    size = expect_vocabulary("draft_logits", rows)
    if (columns := call.get("draft_columns")) is not None:
        if size != (wanted := call["target_ids"].shape[0]):
            raise ValueError(
                f"draft_logits must have shape [..., {wanted}], a logit for each token of"
                f" draft_vocabulary, got {list(rows.shape)}"
            )
        rows, size = rows[..., columns].masked_fill(columns < 0, -torch.inf), columns.shape[0]
    if (mask := call["token_bitmask"]) is None:
        return rows
    mask, words = expect_dtype("token_bitmask", mask, (torch.int32,), "int32"), -(-size // 32)
    if mask.shape[:-1] != rows.shape[:-1] or mask.shape[-1] < words or mask.device != rows.device:
        raise ValueError(
            f"token_bitmask must have shape {[*rows.shape[:-1], words]} on {rows.device}, got"
            f" {list(mask.shape)} on {mask.device}"
        )
    bits = mask[..., :words, None] >> torch.arange(32, dtype=torch.int32, device=mask.device) & 1
    return rows.masked_fill(bits.flatten(-2)[..., :size] == 0, -torch.inf)


def _each_node(
    node: object, rows: torch.Tensor, has_rows: bool, stored: torch.Size | None
) -> torch.Tensor:
    """Return the node of each row, as [M] or [B, M]."""
    count = rows.shape[1]
    if isinstance(node, torch.Tensor):
        node = expect_ids("node", expect_main("node", node))
        if node.dim() > 0:
            return node if has_rows else node[:, None]
        return torch.arange(count, device=node.device) + node
    first, most = expect_int("node", node), stored[0] if stored else MAX_NODES
    if not 0 <= first <= most - count:
        raise ValueError(f"node must leave room for {count} of {most} nodes, got {first}")
    return torch.arange(first, first + count, device=rows.device)
