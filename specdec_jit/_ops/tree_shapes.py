"""From other libraries' descriptions of a tree to `parents`."""

from collections.abc import Sequence

import torch

from .._launch.checks import expect_int, scalar
from .._launch.gate import expect_ids


def parents_from_choices(
    choices: Sequence[Sequence[int]], *, device: torch.device | str | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Convert Medusa's choices, where [0, 2] is the third-best child of the root's best child.

    A choice implies its prefixes, which may be left out, as TensorRT-LLM allows. Nodes are numbered
    as Medusa does: the root, then by depth, then in dictionary order.

    Returns:
        `parents`, and each node's rank among its parent's top tokens (-1 for the root). Both are
        int32 [N].
    """
    if isinstance(choices, torch.Tensor):
        choices = expect_ids("choices", choices).tolist()
    listed = [tuple(scalar("choices", rank) for rank in choice) for choice in choices]
    for path in listed:
        if not path or not all(isinstance(rank, int) and 0 <= rank < 2**31 for rank in path):
            raise ValueError(f"choices must each hold ranks from 0 up, got {list(path)}")
    if len(set(listed)) < len(listed):
        raise ValueError("choices must be distinct")
    prefixes = {path[:depth] for path in listed for depth in range(1, len(path) + 1)}
    paths = sorted(prefixes, key=lambda path: (len(path), path))
    numbers = {path: node for node, path in enumerate([(), *paths])}
    columns = [(-1, -1), *((numbers[path[:-1]], path[-1]) for path in paths)]
    parents, ranks = torch.tensor(columns, dtype=torch.int32, device=device).T.contiguous()
    return parents, ranks


def parents_from_paths(paths: torch.Tensor, num_nodes: int) -> torch.Tensor:
    """Convert TensorRT-LLM's paths [..., paths, length]: node numbers from the root, then -1.

    Returns int32 [..., num_nodes], with -1 for the root and for nodes on no path.
    """
    paths, num_nodes = expect_ids("paths", paths), expect_int("num_nodes", num_nodes)
    if paths.dim() < 2 or num_nodes < 1:
        shape = list(paths.shape)
        raise ValueError(f"paths must be [..., paths, length] with num_nodes >= 1, got {shape}")
    real = (paths >= 0).cummin(-1).values[..., 1:]
    return _link(paths[..., 1:].where(real, -1).flatten(-2), paths[..., :-1].flatten(-2), num_nodes)


def parents_from_links(first_child: torch.Tensor, next_sibling: torch.Tensor) -> torch.Tensor:
    """Convert SGLang's `retrive_next_token` and `retrive_next_sibling`, both [..., N].

    Returns int32 [..., N], with -1 for the root and for nodes that nothing links to.
    """
    first_child = expect_ids("first_child", first_child)
    next_sibling = expect_ids("next_sibling", next_sibling)
    if first_child.device != next_sibling.device:
        devices = f"{first_child.device} and {next_sibling.device}"
        raise ValueError(f"first_child and next_sibling must be on one device, got {devices}")
    if first_child.dim() < 1 or first_child.shape != next_sibling.shape:
        shapes = f"{list(first_child.shape)} and {list(next_sibling.shape)}"
        raise ValueError(f"first_child and next_sibling must both be [..., N], got {shapes}")
    size = first_child.shape[-1]
    own = torch.arange(size, device=first_child.device).expand_as(first_child)
    before = _link(next_sibling, own, size)
    eldest = before.where(before >= 0, own)
    covered = 1
    while covered < size:
        covered *= 2
        eldest = eldest.gather(-1, eldest)
    return _link(first_child, own, size).gather(-1, eldest)


def _link(nodes: torch.Tensor, values: torch.Tensor, size: int) -> torch.Tensor:
    """Return [..., size] holding `values` at `nodes` and -1 elsewhere. Bad nodes are dropped."""
    table = nodes.new_full((*nodes.shape[:-1], size + 1), -1, dtype=torch.int32)
    places = nodes.where((nodes >= 0) & (nodes < size), size).long()
    values = values.clamp(max=size).int()
    return table.scatter_reduce_(-1, places, values, "amax")[..., :size].contiguous()
