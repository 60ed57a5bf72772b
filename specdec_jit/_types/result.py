"""What a verification returns."""

import enum
from dataclasses import dataclass

import torch

from .._launch import abi

_STATUS, _FINISH = abi.members("Status"), abi.members("Finish")


class Status(enum.IntFlag):
    """The flags of `VerifyResult.status`: faults that only the device could see.

    A flagged request still emits ids in range, and other requests are not affected.
    """

    OK = 0
    BAD_TARGET = _STATUS["bad_target"]
    """A target row has a NaN, which is an impossible token, or no possible one, and gives id 0."""
    BAD_DRAFT = _STATUS["bad_draft"]
    """A draft row or list is broken, or gives its own draft no probability. It is ignored."""
    BAD_TOKEN = _STATUS["bad_token"]
    """A draft id is neither -1 nor in the vocabulary. It counts as -1."""
    BAD_SETTING = _STATUS["bad_setting"]
    """A setting or bias is out of range, or the history is spoiled. The other settings hold."""
    BAD_LAYOUT = _STATUS["bad_layout"]
    """`cu_rows` or `slots` points outside its tensors, or at no rows or too many. It emits id 0."""
    BAD_TREE = _STATUS["bad_tree"]
    """A node's parent does not precede it, or the root has one. Such a node is never reached."""


class Finish(enum.IntEnum):
    """The values of `VerifyResult.finish`."""

    NONE = _FINISH["goes_on"]
    STOP = _FINISH["stop_token"]
    """The last emitted token is one of `stop_tokens`."""
    LENGTH = _FINISH["out_of_budget"]
    """`max_tokens` tokens were emitted, the last of them no stop token."""


@dataclass(frozen=True)
class VerifyResult:
    """The outcome of one step for B requests. Tensors are int32 unless noted."""

    tokens: torch.Tensor
    """[B, K+1], or [B, N] for trees: the accepted drafts, one more token, then -1."""
    num_accepted: torch.Tensor
    """[B]: the accepted drafts. Unless it finishes, the request emits one token more."""
    status: torch.Tensor
    """[B]: 0, or `Status` flags."""
    nodes: torch.Tensor | None = None
    """For trees, [B, N]: the accepted path, starting with the root, then -1."""
    logprobs: torch.Tensor | None = None
    """With `logprobs`, float32 like `tokens`: the log-probability of each, then 0."""
    num_emitted: torch.Tensor | None = None
    """With `stop_tokens` or `max_tokens`, [B]: how many of `tokens` are not -1."""
    finish: torch.Tensor | None = None
    """With `stop_tokens` or `max_tokens`, [B]: a `Finish`."""
    ranks: torch.Tensor | None = None
    """With a `Logprobs`, like `tokens`: how many tokens are at least as likely as each, then 0."""
    top_ids: torch.Tensor | None = None
    """With a `Logprobs`, [B, columns, top]: the likeliest possible tokens, best first, then -1."""
    top_logprobs: torch.Tensor | None = None
    """With a `Logprobs`, float32 like `top_ids`: the log-probability of each, or -inf for a -1."""
    entropy: torch.Tensor | None = None
    """With `Logprobs(entropy=True)`, float32 like `tokens`: each row's entropy in nats, then 0."""
