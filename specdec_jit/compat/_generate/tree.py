"""The drafts of one step. A chain is a tree of width 1."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from ..._ops.tree_utils import tree_mask, tree_positions
from ..._types.probs import Probs
from ..._types.tuner import DraftTuner


class Shape:
    """`widths` gives the children of every node, level by level."""

    def __init__(self, widths: tuple[int, ...], device: torch.device) -> None:
        self.widths, self.is_chain = widths, set(widths) <= {1}
        self.levels, parents = [range(1)], [-1]
        for width in widths:
            parents += [node for node in self.levels[-1] for _ in range(width)]
            self.levels.append(range(self.levels[-1].stop, len(parents)))
        self.paths: list[list[int]] = [[]]  # the nodes below the root that lead to each node
        for node, parent in enumerate(parents[1:], 1):
            self.paths.append([*self.paths[parent], node])
        self.parents = torch.tensor(parents, device=device)
        self.depths, self.mask = tree_positions(self.parents), tree_mask(self.parents)


shape_of = functools.lru_cache(maxsize=64)(Shape)


@dataclass(frozen=True)
class Drafts:
    shape: Shape
    tokens: torch.Tensor
    """[B, N] with the root. A -1 ends a chain early."""
    q: Probs | None = None
    """That of each node, unless the drafts are fixed."""
    drafting: str | None = None
    tuner: DraftTuner | None = None

    def q_of_first(self, nodes: int) -> Probs | None:
        if self.q is None:
            return None
        parts: list[Any] = [part if part is None else part[:, :nodes] for part in self.q]
        return type(self.q)(*parts)
