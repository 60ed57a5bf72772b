"""What a verification is to say about the rows of the tokens that it emits."""

from dataclasses import dataclass

import torch

from .._launch import abi
from .._launch.checks import choice, expect_int, flag

KINDS = abi.members("LogprobsOf")
MOST_LISTED = 64
_TILE, _STRIPES, _NOTE_BYTES = map(abi.constant, ("kTileSize", "kStripes", "kNoteBytes"))


@dataclass(frozen=True)
class Logprobs:
    """Pass it as `logprobs=` for a result with `logprobs`, `ranks`, `top_ids` and `top_logprobs`.

    It costs one more launch, which reads a part of each row that gave a token.

    Attributes:
        top: how many of each row's likeliest tokens to list, from 0 to 64.
        of: the distribution that is described. "raw" is that after the bitmask alone, which is
            vLLM's default. "scaled" is also after penalties, biases, `min_tokens` and the
            temperature, as with `logprobs=True`. "sampled" is also after top-k, top-p and min-p,
            so it is the one that the token follows. A greedy request is described at temperature 1
            and without filters.
        entropy: also return that distribution's entropy.
    """

    top: int = 0
    of: str = "scaled"
    entropy: bool = False

    def __post_init__(self) -> None:
        if not 0 <= (top := expect_int("top", self.top)) <= MOST_LISTED:
            raise ValueError(f"top must be from 0 to {MOST_LISTED}, got {top}")
        choice("of", self.of, KINDS)
        object.__setattr__(self, "top", top)
        object.__setattr__(self, "entropy", flag("entropy", self.entropy))


def new_fields(logprobs: Logprobs, tokens: torch.Tensor) -> dict[str, torch.Tensor]:
    """The result's fields besides `logprobs`."""
    top_ids = tokens.new_empty(*tokens.shape, logprobs.top)
    fields = {"ranks": torch.empty_like(tokens), "top_ids": top_ids}
    fields["top_logprobs"] = torch.empty_like(top_ids, dtype=torch.float32)
    if logprobs.entropy:
        fields["entropy"] = torch.empty_like(tokens, dtype=torch.float32)
    return fields


def new_notes(logits: torch.Tensor, requests: int, nodes: int) -> torch.Tensor | None:
    """Scratch memory with a note for each stripe of each row, and room for one more to align."""
    if not logits.is_cuda:
        return None
    stripes = min((logits.shape[-1] + _TILE - 1) // _TILE, _STRIPES)
    return logits.new_empty(
        (requests * nodes * stripes + 1) * (_NOTE_BYTES // 4), dtype=torch.float32
    )
