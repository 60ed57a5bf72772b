"""A draft distribution that is given by its few possible tokens."""

from typing import NamedTuple

import torch

from .._launch import abi
from .._launch.checks import expect_int

LONGEST_LIST = abi.constant("kLongestList")
USUAL_KEEP = 64


class SparseProbs(NamedTuple):
    """For each draft row, the tokens that could be drawn there. Pass it as `draft_probs=`.

    `propose` makes these. Verifying them reads no row of the drafter's, and is exact for any list,
    as long as the drafts were drawn from it.

    Attributes:
        ids: [..., M] of the target's ids, int32 or int64, padded with -1. M is at most 256.
        probs: [..., M]: the probability of each. Each list is divided by its sum.
    """

    ids: torch.Tensor
    probs: torch.Tensor

    @classmethod
    def empty(
        cls,
        slots: int,
        nodes: int,
        keep: int = USUAL_KEEP,
        device: torch.device | str | int | None = None,
    ) -> "SparseProbs":
        """Make a store for `propose(out=...)`. `nodes` is K for chains and N for trees."""
        shape = expect_int("slots", slots), expect_int("nodes", nodes), expect_keep(keep)
        ids = torch.full(shape, -1, dtype=torch.int32, device=device)
        return cls(ids, torch.zeros_like(ids, dtype=torch.float32))


def expect_keep(keep: int) -> int:
    if not 1 <= (keep := expect_int("keep", keep)) <= LONGEST_LIST:
        raise ValueError(f"keep must be from 1 to {LONGEST_LIST}, got {keep}")
    return keep
