"""The tokens that penalties count, kept on the device."""

from collections.abc import Sequence
from typing import Any

import torch

from .._checks import MAX_VOCABULARY, expect_int
from .._gate import expect_ids, expect_main
from .._launch import launch

# These mirror `Seen` and `TileHistory` in core/history.h, in words of 32 bits.
_TILE = 1024
_IN_PROMPT, _ONCE, _MOST_COUNT = _TILE, 2 * _TILE, 2**21 - 1
_LENGTH, _LIST, _IS_SPOILED, _INDEX = 0, slice(1, 1 + _TILE), 1 + _TILE, _TILE + 32
_WORDS = _INDEX + _TILE // 2

_MOST_ROWS = _MOST_COLUMNS = 2**16

Tokens = Sequence[int] | torch.Tensor


class TokenHistory:
    """Each slot's prompt and output so far, for the penalties of a `Sampling`.

    It keeps counts and not the text, so a context may have any length, and a step's cost grows only
    with the distinct tokens. It takes 6.125 bytes for each slot and token of the vocabulary, which
    is 0.93 MB a slot at 151,936 tokens. Every slot starts empty.

    Args:
        slots: the number of requests in a batch, or of slots if calls have `slots`.
        device: that of the logits; by default torch's default device.
    """

    def __init__(
        self, slots: int, vocabulary_size: int, device: torch.device | str | int | None = None
    ) -> None:
        slots, size = expect_int("slots", slots), expect_int("vocabulary_size", vocabulary_size)
        if slots < 1:
            raise ValueError(f"slots must be at least 1, got {slots}")
        if not 1 <= size <= MAX_VOCABULARY:
            raise ValueError(f"vocabulary_size must be from 1 to {MAX_VOCABULARY}, got {size}")
        self._size = size
        with torch.inference_mode(False):  # so that `start` works in either mode
            table = uninitialised_table(slots, size, device).zero_()
        self._table = expect_main("a history", table)

    def start(self, slot: int, prompt: Tokens, output: Tokens = ()) -> None:
        """Give a slot to a new request. `output` is what it has emitted already, if it resumes.

        Both are lists or one-dimensional tensors, in which -1 is skipped. An id outside the
        vocabulary raises `ValueError`. In a tensor on a GPU, which is not waited for, it spoils the
        slot instead: see `extend`.
        """
        if not 0 <= (slot := expect_int("slot", slot)) < len(self._table):
            raise ValueError(f"slot must be from 0 to {len(self._table) - 1}, got {slot}")
        (in_prompt, wild_prompt), (counts, wild_output) = (
            self._count(*named) for named in (("prompt", prompt), ("output", output))
        )
        entries = counts.clamp(max=_MOST_COUNT) * _ONCE + (in_prompt > 0) * _IN_PROMPT
        is_seen = entries > 0
        lengths = is_seen.cumsum(1)
        index = lengths * is_seen
        entries += torch.arange(_TILE, device=entries.device)
        # The tokens that were not seen all go to the word before the list, which is the length.
        own = self._table[slot]
        own[:, : _LIST.stop].scatter_(1, index, entries.int())
        own[:, _LENGTH] = lengths[:, -1]
        own[:, _INDEX:] = index.short().view(torch.int32)
        own[0, _IS_SPOILED] = wild_prompt | wild_output | (counts.max() > _MOST_COUNT)

    def extend(self, tokens: torch.Tensor, slots: torch.Tensor | None = None) -> torch.Tensor:
        """Count a step's tokens as output, in one launch that never waits and can be captured.

        Args:
            tokens: [B, columns] or [B], as a verification or `sample` returns them. -1 is skipped.
            slots: [B]. By default there is a row of `tokens` for each slot.

        Returns:
            int32 [B]: 0, or a `Status`. `BAD_LAYOUT` marks a row whose slot does not exist.
            `BAD_TOKEN` marks one with an id outside the vocabulary, or with a token that its slot
            has already counted 2,097,151 times. That spoils the slot until its next `start`: a
            request that is penalised by it gets `BAD_SETTING`.
        """
        shape = (tokens := expect_main("tokens", tokens)).shape
        if len(shape) not in (1, 2) or shape[0] > _MOST_ROWS or shape[-1] > _MOST_COLUMNS:
            raise ValueError(
                f"tokens must have shape [B] or [B, columns], both at most {_MOST_ROWS},"
                f" got {list(shape)}"
            )
        status = tokens.new_empty(shape[0], dtype=torch.int32)
        launch("history", "extend", (tokens, slots, self._size), (self._table, status), False)
        return status

    def _count(self, argument: str, tokens: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the counts as [tiles, tile size], and whether an id is outside the vocabulary."""
        ids = _as_ids(argument, tokens)
        is_wild = (ids < -1) | (ids >= self._size)
        if ids.is_cpu and is_wild.any():
            raise ValueError(
                f"{argument} must hold ids below {self._size} or -1, got {int(ids[is_wild][0])}"
            )
        is_counted = (ids >= 0) & ~is_wild
        ids, ones, is_wild = (
            x.to(self._table.device) for x in (ids * is_counted, is_counted.long(), is_wild.any())
        )
        counts = ones.new_zeros(self._table.shape[1] * _TILE).index_add_(0, ids, ones)
        return counts.view(-1, _TILE), is_wild


def uninitialised_table(slots: int, size: int, device: Any) -> torch.Tensor:
    return torch.empty(slots, -(-size // _TILE), _WORDS, dtype=torch.int32, device=device)


def _as_ids(argument: str, tokens: Any) -> torch.Tensor:
    if not isinstance(tokens, torch.Tensor):
        try:
            tokens = torch.tensor(tokens, dtype=None if len(tokens) else torch.int64, device="cpu")
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"{argument} must be a tensor or a list of ids: {error}") from None
    ids = expect_ids(argument, expect_main(argument, tokens))
    if ids.dim() != 1:
        raise ValueError(f"{argument} must have one dimension, got shape {list(ids.shape)}")
    return ids


def table_of(history: TokenHistory | None) -> torch.Tensor | None:
    """Return what the kernels take."""
    if history is not None and not isinstance(history, TokenHistory):
        name = type(history).__name__
        raise TypeError(f"history must be a specdec_jit.TokenHistory, got {name}")
    return None if history is None else history._table
