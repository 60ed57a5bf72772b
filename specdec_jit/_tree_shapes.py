"""From other libraries' descriptions of a tree to `parents`."""

from collections.abc import Sequence

import torch

from ._checks import expect_ids


def parents_from_choices(
    choices: Sequence[Sequence[int]], *, device: torch.device | str | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Convert Medusa's choices, where [0, 2] is the third-best child of the root's best child.

    Nodes are numbered as Medusa does: the root, then by depth, then in dictionary order.

    Returns:
        `parents`, and each node's rank among its parent's top tokens (-1 for the root). Both are
        int32 [len(choices) + 1].
    """
    paths = sorted(map(tuple, choices), key=lambda path: (len(path), path))
    numbers = {path: number for number, path in enumerate([(), *paths])}
    if len(numbers) <= len(paths):
        raise ValueError("choices must be distinct and not empty")
    for path in paths:
        if not isinstance(path[-1], int) or path[-1] < 0:
            raise ValueError(f"choices must hold ranks from 0 up, got {list(path)}")
        if path[:-1] not in numbers:
            raise ValueError(f"choices has {list(path)} but not its parent {list(path[:-1])}")
    columns = [(-1, -1), *((numbers[path[:-1]], path[-1]) for path in paths)]
    parents, ranks = torch.tensor(columns, dtype=torch.int32, device=device).T.contiguous()
    return parents, ranks


def parents_from_paths(paths: torch.Tensor, num_nodes: int) -> torch.Tensor:
    """Convert TensorRT-LLM's paths [..., paths, length]: node numbers from the root, then -1.

    Returns int32 [..., num_nodes], with -1 for the root and for nodes on no path.
    """
    expect_ids("paths", paths)
    if paths.dim() < 2 or num_nodes < 1:
        shape = list(paths.shape)
        raise ValueError(f"paths must be [..., paths, length] with num_nodes >= 1, got {shape}")
    real = (paths >= 0).cummin(-1).values[..., 1:]
    return _link(paths[..., 1:].where(real, -1).flatten(-2), paths[..., :-1].flatten(-2), num_nodes)


def parents_from_links(first_child: torch.Tensor, next_sibling: torch.Tensor) -> torch.Tensor:
    """Convert SGLang's `retrive_next_token` and `retrive_next_sibling`, both [..., N].

    Returns int32 [..., N], with -1 for the root and for nodes that nothing links to.
    """
    expect_ids("first_child", first_child)
    expect_ids("next_sibling", next_sibling)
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
