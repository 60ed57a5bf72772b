"""Verification from the target's picks or probabilities, for the peers' calls that start there."""

from typing import NamedTuple

import torch

from ._checks import expect_main
from ._launch import launch


class NodeOutputs(NamedTuple):
    """The tensors that SGLang's and TokenSpeed's calls write."""

    predicts: torch.Tensor
    accept_index: torch.Tensor
    accept_token_num: torch.Tensor


Links = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def verify_picks(
    out: NodeOutputs, candidates: torch.Tensor, links: Links | None, picks: torch.Tensor, pdl: bool
) -> None:
    launch("given", "verify_picks", (*_head(out, candidates, links), picks, pdl), out)


def verify_with_coins(
    out: NodeOutputs,
    candidates: torch.Tensor,
    links: Links | None,
    coins: tuple[torch.Tensor, torch.Tensor],
    target_probs: torch.Tensor,
    draft_probs: torch.Tensor | None,
    thresholds: tuple[float, float],
    *,
    inclusive: bool = False,
    subtracts: bool = False,
    no_proposal: float | None = None,
    pdl: bool = True,
) -> None:
    """The keywords are those of `GivenArgs`. With `no_proposal`, `draft_probs` is the real q."""
    uses_q = no_proposal is not None
    values = (
        *(*_head(out, candidates, links), *coins, target_probs, draft_probs, *thresholds),
        *(inclusive, subtracts, uses_q, no_proposal or 0.0, pdl),
    )
    launch("given", "verify_with_coins", values, out if uses_q else (*out, draft_probs))


def _head(out: NodeOutputs, candidates: torch.Tensor, links: Links | None) -> tuple[object, ...]:
    expect_main("candidates", candidates)
    return candidates, links is not None, *(links or ()), *out
