"""The q of sampled drafts: the distribution that each was drawn from, and what was drawn."""

from typing import NamedTuple

import torch

from .._launch import abi
from .._launch.checks import expect_int, expect_vocabulary_size

LONGEST_LIST: int = abi.constant("kLongestList")
USUAL_KEEP = 64

Device = torch.device | str | int | None


class SparseProbs(NamedTuple):
    """For each draft row, the tokens that could be drawn there. Pass it as `draft_probs=`.

    `propose` makes these. Verifying them reads no row of the drafter's, and is exact for any list
    that the drafts were drawn from.

    Attributes:
        ids: [..., M] of the target's ids, int32 or int64, padded with -1. M is at most 256.
        probs: [..., M]: the probability of each. Each list is divided by its sum.
        drawn: where `propose` notes its drafts, so that the verification can judge one that has
            been dropped since, and flag any other edit. The verification then clears it. If you
            slice or stack the other two, do the same to this. With None, the drafts are taken on
            trust.
    """

    ids: torch.Tensor
    probs: torch.Tensor
    drawn: torch.Tensor | None = None

    @classmethod
    def empty(
        cls, slots: int, nodes: int, keep: int = USUAL_KEEP, device: Device = None
    ) -> "SparseProbs":
        """Make a store for `propose(out=...)`. `nodes` is K for chains and N for trees."""
        shape = expect_int("slots", slots), expect_int("nodes", nodes)
        if (keep := expect_keep(keep)) == 0:
            raise ValueError(
                "keep must be at least 1 for lists. DenseProbs.empty stores whole rows."
            )
        ids = torch.full((*shape, keep), -1, dtype=torch.int32, device=device)
        drawn = ids.new_zeros(*shape, 1 + max(keep, USUAL_KEEP))
        return cls(ids, torch.zeros_like(ids, dtype=torch.float32), drawn)


class DenseProbs(NamedTuple):
    """The q that `propose(keep=0)` gives: a whole row for each draft. Pass it as `draft_probs=`.

    Attributes:
        log_weights: float32 [..., V] by the target's ids. q is their softmax.
        drawn: as in `SparseProbs`.
    """

    log_weights: torch.Tensor
    drawn: torch.Tensor | None = None

    @classmethod
    def empty(
        cls, slots: int, nodes: int, vocabulary_size: int, device: Device = None
    ) -> "DenseProbs":
        """Make a store for `propose(out=...)`. `nodes` is K for chains and N for trees."""
        shape = expect_int("slots", slots), expect_int("nodes", nodes)
        size = expect_vocabulary_size(vocabulary_size)
        rows = torch.full((*shape, size), -torch.inf, dtype=torch.float32, device=device)
        return cls(rows, rows.new_zeros(*shape, 1 + LONGEST_LIST, dtype=torch.int32))


Probs = SparseProbs | DenseProbs


def expect_keep(keep: int) -> int:
    if not 0 <= (keep := expect_int("keep", keep)) <= LONGEST_LIST:
        raise ValueError(f"keep must be from 0 to {LONGEST_LIST}, got {keep}")
    return keep
