"""The bookkeeping around a tree's verification. Each function is one launch, with no wait."""

from typing import NamedTuple

import torch

from ._checks import expect_main
from ._launch import launch
from ._seeds import Ints


def tree_positions(parents: torch.Tensor, start: Ints = 0) -> torch.Tensor:
    """Return each node's position: `start`, the root's, plus its depth.

    `parents` is [N] or [B, N], and `start` an int or [B]. The result is int64, and is [N] only if
    neither has a batch. A node whose parent does not precede it counts as a root.
    """
    batch = _batch_of(parents)
    if not batch and isinstance(start, torch.Tensor):
        batch = start.shape[:1]
    positions = parents.new_empty((*batch, parents.shape[-1]), dtype=torch.int64)
    values = (parents, start, batch[0] if batch else 1, positions, None, None)
    launch("steps", "ancestry", values, (positions,))
    return positions


def tree_mask(parents: torch.Tensor, *, packed: bool = False) -> torch.Tensor:
    """Return which nodes each node attends to: itself and its ancestors.

    For `parents` [N] or [B, N] the result is bool [..., N, N]. Packed, it is int32
    [..., N, ceil(N / 32)], where bit j % 32 of word j // 32 stands for node j.
    """
    batch = _batch_of(parents)
    size = parents.shape[-1]
    width, dtype = (-(-size // 32), torch.int32) if packed else (size, torch.bool)
    mask = parents.new_empty((*parents.shape, width), dtype=dtype)
    values = (
        parents,
        0,
        batch[0] if batch else 1,
        None,
        *((None, mask) if packed else (mask, None)),
    )
    launch("steps", "ancestry", values, (mask,))
    return mask


def _batch_of(parents: torch.Tensor) -> torch.Size:
    expect_main("parents", parents)
    if parents.dim() not in (1, 2) or not 1 <= parents.shape[-1] <= 1024:
        shape = list(parents.shape)
        raise ValueError(f"parents must be [N] or [B, N] with N from 1 to 1024, got {shape}")
    return parents.shape[:-1]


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
    expect_main("nodes", nodes)
    if nodes.dim() != 2 or not 1 <= nodes.shape[1] <= 1024:
        raise ValueError(f"nodes must be [B, N] with N from 1 to 1024, got {list(nodes.shape)}")
    shapes = nodes.shape, nodes.shape, nodes.shape[:1]
    indices = Compaction(*(nodes.new_empty(shape, dtype=torch.int64) for shape in shapes))
    values = (nodes, start, cu_rows, *indices)
    launch("steps", "compaction", values, tuple(indices))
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
    expect_main("new_draft_tokens", new_draft_tokens)
    if new_draft_tokens.dim() != 3:
        shape = list(new_draft_tokens.shape)
        raise ValueError(f"new_draft_tokens must have shape [B, rows, max_top_k], got {shape}")
    if type(cur_draft_idx) is not int:
        raise TypeError(f"cur_draft_idx must be an int, got {type(cur_draft_idx).__name__}")
    for name, given, tensor, axis, extra in [
        ("batch_size", batch_size, new_draft_tokens, 0, 0),
        ("max_top_k", max_top_k, new_draft_tokens, -1, 0),
        ("max_draft_len", max_draft_len, draft_tokens_indices_cumsum, -1, 1),
        ("max_total_draft_tokens", max_total_draft_tokens, draft_tokens_buffer, -1, 1),
    ]:
        if given is not None and tensor.shape[axis] != given + extra:
            raise ValueError(f"{name} is {given}, which does not fit shape {list(tensor.shape)}")
    status = new_draft_tokens.new_empty(len(new_draft_tokens), dtype=torch.int32)
    indices = tokens_gather_idx, top_k_list, draft_tokens_indices_cumsum, cur_draft_idx
    values = (new_draft_tokens, draft_tokens_buffer, *indices, status)
    launch("steps", "extract", values, (draft_tokens_buffer, status))
    return status
