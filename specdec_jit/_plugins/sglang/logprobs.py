"""Gives a verification's log-probabilities the shape that SGLang's own have."""

import torch
from torch import Tensor

from ..._types.result import VerifyResult
from .port import Call, Scores


def can_be_scored(call: Call) -> bool:
    """With a dense q, it would take kernels that `build --for sglang` leaves out."""
    return not any(
        torch.is_tensor(call.drafting.get(name)) for name in ("draft_probs", "draft_logits")
    )


def scores_of(result: VerifyResult, call: Call) -> Scores:
    """This comes after `tree_outputs` or `block_outputs`, which complete the lists."""
    assert not (result.logprobs is None or result.top_logprobs is None or result.top_ids is None)
    fields = result.logprobs, result.top_logprobs, result.top_ids
    return Scores(*(_with_columns(own, call.depths or own.shape[1]) for own in fields))


def _with_columns(field: Tensor, columns: int) -> Tensor:
    """A tree's outputs have a column for each depth, and ours one for each node."""
    if missing := columns - field.shape[1]:
        return torch.nn.functional.pad(field, (*(0, 0) * (field.dim() - 2), 0, missing))
    return field
