"""Gives a verification's log-probabilities the shape and the values that SGLang's own have."""

import torch
from torch import Tensor

from ..._types.result import VerifyResult
from .port import Call, Scores

_IMPOSSIBLE = torch.finfo(torch.float32).min  # SGLang's value, as JSON has no infinity


def can_be_scored(call: Call) -> bool:
    """With a dense q, it would take kernels that `build --for sglang` leaves out."""
    return not any(
        torch.is_tensor(call.drafting.get(name)) for name in ("draft_probs", "draft_logits")
    )


def scores_of(result: VerifyResult, call: Call) -> Scores:
    assert not (result.logprobs is None or result.top_logprobs is None or result.top_ids is None)
    fields = result.logprobs, result.top_logprobs, result.top_ids
    logprobs, values, ids = (_with_columns(own, call.depths or own.shape[1]) for own in fields)
    if ids.shape[-1]:
        values, ids = values.clamp_(min=_IMPOSSIBLE), _completed(ids)
    return Scores(logprobs, values, ids)


def _with_columns(field: Tensor, columns: int) -> Tensor:
    """A tree's outputs have a column for each depth, and ours one for each node."""
    if missing := columns - field.shape[1]:
        return torch.nn.functional.pad(field, (*(0, 0) * (field.dim() - 2), 0, missing))
    return field


def _completed(ids: Tensor) -> Tensor:
    """SGLang decodes every id, so where too few tokens are possible a list goes on with others."""
    top = ids.shape[-1]
    uses = (ids[..., None] == torch.arange(2 * top, device=ids.device)).sum(-2)
    return ids.where(ids >= 0, uses.argsort(stable=True)[..., :top])
