"""Rows of logits that list only their best tokens."""

from typing import NamedTuple

import torch


class SparseLogits(NamedTuple):
    """The best tokens of each row, as a `DraftHead` gives them. `propose` takes it for its logits.

    Attributes:
        ids: [..., M] distinct tokens, int32 or int64, padded with -1. M is at most 256. A head
            lists the best first, with the lowest id on ties, but `propose` takes any order.
        logits: [..., M]: the logit of each, and -inf in the padding. A head's are float32.
    """

    ids: torch.Tensor
    logits: torch.Tensor
