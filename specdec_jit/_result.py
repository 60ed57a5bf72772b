"""What a verification returns."""

import enum
from dataclasses import dataclass

import torch


class Status(enum.IntFlag):
    """The flags of `VerifyResult.status`: faults that only the device could see.

    A flagged request still emits ids in range, and other requests are not affected.
    """

    OK = 0
    BAD_TARGET = 1
    """A target row that the walk reached has a NaN, a +inf, or only -inf. It emits id 0."""
    BAD_DRAFT = 2
    """A draft row is broken likewise, or gives its own draft no probability. It is ignored."""
    BAD_TOKEN = 4
    """A draft id is neither -1 nor in the vocabulary. It counts as -1."""
    BAD_SETTING = 8
    """A per-request setting is out of range. The request is decoded greedily."""
    BAD_LAYOUT = 16
    """`cu_rows` gives the request no rows, too many, or rows that do not exist. It emits id 0."""


@dataclass(frozen=True)
class VerifyResult:
    """The outcome of one step for B requests. All fields are int32, on the logits' device."""

    tokens: torch.Tensor
    """[B, K+1]: the accepted drafts, one more token, then -1."""
    num_accepted: torch.Tensor
    """[B]: the accepted drafts. The request emits one token more than this."""
    status: torch.Tensor
    """[B]: 0, or `Status` flags."""
