"""Verification from the target's picks or probabilities, for the peers' calls that start there."""

from typing import NamedTuple

import torch

from .._launch.export import Export, Fields, adapter_pdl, named
from .._launch.gate import expect_main

_PICKS, _COINS = Export("from_probs", "verify_picks"), Export("from_probs", "verify_with_coins")


class Candidates(NamedTuple):
    """The first arguments of SGLang's and TokenSpeed's calls. A chain has no links."""

    predicts: torch.Tensor
    accept_index: torch.Tensor
    accept_token_num: torch.Tensor
    candidates: torch.Tensor
    is_tree: bool = False
    retrive_index: torch.Tensor | None = None
    retrive_next_token: torch.Tensor | None = None
    retrive_next_sibling: torch.Tensor | None = None


def verify_picks(tree: Candidates, picks: torch.Tensor, enable_pdl: bool | None = None) -> None:
    _PICKS.launch(_fields_of(tree) | {"target_predict": picks}, adapter_pdl(enable_pdl))


def verify_with_coins(tree: Candidates, enable_pdl: bool | None = None, **fields: object) -> None:
    _COINS.launch(_fields_of(tree) | fields, adapter_pdl(enable_pdl))


def _fields_of(tree: Candidates) -> Fields:
    return named(tree) | {"candidates": expect_main("candidates", tree.candidates)}
