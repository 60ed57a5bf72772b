"""The bookkeeping around a tree's verification. Each function is one launch, with no wait."""

from typing import NamedTuple

import torch

from .._launch.checks import MAX_NODES, expect_drafts, expect_rows, flag, scalar
from .._launch.export import Export, named
from .._launch.gate import expect_main
from .._types.sampling import Ints

_ANCESTRY, _COMPACTION = Export("tree_utils", "ancestry"), Export("tree_utils", "compaction")
_EXTRACT = Export("tree_utils", "extract")


def tree_positions(parents: torch.Tensor, start: Ints = 0) -> torch.Tensor:
    """Return each node's position: `start`, the root's, plus its depth.

    `parents` is [N] or [B, N], and `start` an int or [B]. The result is int64, and is [N] only if
    neither has a batch. A node whose parent does not precede it counts as a root.
    """
    parents = _expect_parents(parents)
    batch, size = parents.shape[:-1], parents.shape[-1]
    if not batch and isinstance(start, torch.Tensor):
        batch = expect_main("start", start).shape[:1]
    requests = batch[0] if batch else 1
    expect_rows("parents", requests * size)
    positions = parents.new_empty((*batch, size), dtype=torch.int64)
    fields = {"parents": parents, "requests": requests, "start": start, "positions": positions}
    _ANCESTRY.launch(fields)
    return positions


def tree_mask(parents: torch.Tensor, *, packed: bool = False) -> torch.Tensor:
    """Return which nodes each node attends to: itself and its ancestors.

    For `parents` [N] or [B, N] the result is bool [..., N, N]. Packed, it is int32
    [..., N, ceil(N / 32)], where bit j % 32 of word j // 32 stands for node j.
    """
    parents = _expect_parents(parents)
    size, packed = parents.shape[-1], flag("packed", packed)
    expect_rows("parents", parents.numel())
    width, dtype = (-(-size // 32), torch.int32) if packed else (size, torch.bool)
    mask = parents.new_empty((*parents.shape, width), dtype=dtype)
    fields = {"parents": parents, "requests": parents.numel() // size, "start": 0}
    _ANCESTRY.launch(fields | {"packed_mask" if packed else "mask": mask})
    return mask


def _expect_parents(parents: torch.Tensor) -> torch.Tensor:
    parents = expect_main("parents", parents)
    if parents.dim() not in (1, 2) or not 1 <= parents.shape[-1] <= MAX_NODES:
        shape = list(parents.shape)
        raise ValueError(f"parents must be [N] or [B, N] with N from 1 to {MAX_NODES}, got {shape}")
    return parents


class Compaction(NamedTuple):
    """Int64 indices. `cache[destination] = cache[source]` keeps just the accepted paths."""

    source: torch.Tensor
    """[B, N]: where each node of the path is. Past its end, the root's place."""
    destination: torch.Tensor
    """[B, N]: where it belongs. Past the path's end, the root's place again, which is harmless."""
    last_row: torch.Tensor
    """[B]: the last accepted node's row among all [B * N], or packed, rows of hidden states."""


def compaction(
    nodes: torch.Tensor, start: Ints = 0, *, cu_rows: torch.Tensor | None = None
) -> Compaction:
    """Say how to move the accepted paths, a result's `nodes`, to the front of their KV caches.

    Node n of request b is taken to be at `start[b] + n`. `cu_rows` is that of the verification.
    """
    nodes = expect_main("nodes", nodes)
    expect_drafts("nodes", nodes, with_root=True)
    shapes = nodes.shape, nodes.shape, nodes.shape[:1]
    indices = Compaction(*(nodes.new_empty(shape, dtype=torch.int64) for shape in shapes))
    _COMPACTION.launch({"nodes": nodes, "cu_rows": cu_rows, "start": start, **named(indices)})
    return indices


def extract_draft_tokens(
    new_draft_tokens: torch.Tensor,
    draft_tokens_buffer: torch.Tensor,
    tokens_gather_idx: torch.Tensor,
    top_k_list: torch.Tensor,
    draft_tokens_indices_cumsum: torch.Tensor,
    cur_draft_idx: int,
    batch_size: int | None = None,
    max_draft_len: int | None = None,
    max_total_draft_tokens: int | None = None,
    max_top_k: int | None = None,
) -> torch.Tensor:
    """Gather one layer's drafts into a static tree's buffer, as TensorRT-LLM's op of that job does.

    The first `top_k_list[i]` tokens of row `tokens_gather_idx[i]` are written, one i after another,
    from column `draft_tokens_indices_cumsum[cur_draft_idx]`. Other cells are left alone. The four
    sizes follow from the shapes; if given, they are checked against them.

    Args:
        new_draft_tokens: [B, rows, max_top_k], best first.
        draft_tokens_buffer: [B or more, max_total_draft_tokens + 1]. Column 0 is the first draft.
        tokens_gather_idx, top_k_list: [E], shared by all requests.
        draft_tokens_indices_cumsum: [max_draft_len + 1]: each layer's first column.

    Returns:
        int32 [B]: 0, or `Status.BAD_LAYOUT` if an index is out of range or the layer overflows its
        columns. Then nothing was written.
    """
    new_draft_tokens = expect_main("new_draft_tokens", new_draft_tokens)
    if new_draft_tokens.dim() != 3:
        shape = list(new_draft_tokens.shape)
        raise ValueError(f"new_draft_tokens must have shape [B, rows, max_top_k], got {shape}")
    expect_rows("new_draft_tokens", new_draft_tokens.shape[0])
    starts = "draft_tokens_indices_cumsum", draft_tokens_indices_cumsum
    buffer = "draft_tokens_buffer", draft_tokens_buffer
    _expect_size("batch_size", batch_size, new_draft_tokens.shape[:1], 0)
    _expect_size("max_top_k", max_top_k, new_draft_tokens.shape, 0)
    _expect_size("max_draft_len", max_draft_len, expect_main(*starts).shape, 1)
    _expect_size("max_total_draft_tokens", max_total_draft_tokens, expect_main(*buffer).shape, 1)
    status = new_draft_tokens.new_empty(new_draft_tokens.shape[0], dtype=torch.int32)
    fields = {
        "new_draft_tokens": new_draft_tokens,
        "tokens_gather_idx": tokens_gather_idx,
        "top_k_list": top_k_list,
        "draft_tokens_indices_cumsum": draft_tokens_indices_cumsum,
        "cur_draft_idx": cur_draft_idx,
        "draft_tokens_buffer": draft_tokens_buffer,
        "status": status,
    }
    _EXTRACT.launch(fields)
    return status


def _expect_size(argument: str, given: int | None, shape: torch.Size, extra: int) -> None:
    """Check a size that the last dimension of `shape` implies, with `extra` entries more."""
    if (given := scalar(argument, given)) is not None and shape[-1:] != (given + extra,):
        raise ValueError(f"{argument} is {given}, which does not fit shape {list(shape)}")
