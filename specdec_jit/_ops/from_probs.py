"""Verification from the target's picks or probabilities, for the peers' calls that start there."""

from typing import NamedTuple

import torch

from .._gate import expect_main
from .._launch import adapter_pdl, launch


class NodeOutputs(NamedTuple):
    """The tensors that SGLang's and TokenSpeed's calls write."""

    predicts: torch.Tensor
    accept_index: torch.Tensor
    accept_token_num: torch.Tensor


Links = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def verify_picks(
    out: NodeOutputs,
    candidates: torch.Tensor,
    links: Links | None,
    picks: torch.Tensor,
    enable_pdl: bool | None = None,
) -> None:
    inputs = *_head(candidates, links), picks
    launch("from_probs", "verify_picks", inputs, tuple(out), False, adapter_pdl(enable_pdl))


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
    enable_pdl: bool | None = None,
) -> None:
    """The keywords are those of `FromProbsArgs`. With `no_proposal`, `draft_probs` is q."""
    uses_q = no_proposal is not None
    inputs = (
        *(*_head(candidates, links), *coins, target_probs, *thresholds),
        *(inclusive, subtracts, uses_q, no_proposal or 0.0, *([draft_probs] if uses_q else [])),
    )
    outputs = tuple(out) if uses_q else (draft_probs, *out)
    pdl, constants = adapter_pdl(enable_pdl), (*thresholds, no_proposal)
    launch("from_probs", "verify_with_coins", inputs, outputs, False, pdl, constants)


def _head(candidates: torch.Tensor, links: Links | None) -> tuple[object, ...]:
    return expect_main("candidates", candidates), links is not None, *(links or ())
