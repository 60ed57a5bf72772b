"""The tokens that penalties count, kept on the device."""

from collections.abc import Sequence
from typing import Any

import torch

from .._checks import MAX_VOCABULARY, expect_int
from .._gate import expect_ids, expect_main
from .._launch import launch

# These mirror `TileHistory` in core/history.h, in words of 32 bits.
_TILE = 1024
_WORDS = _TILE + 32 + _TILE // 2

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
        self._table = expect_main("a history", uninitialised_table(slots, size, device).zero_())

    def start(self, slot: int, prompt: Tokens, output: Tokens = ()) -> None:
        """Give a slot to a new request. `output` is what it has emitted already, if it resumes.

        Both are lists or one-dimensional tensors, in which -1 is skipped. An id outside the
        vocabulary raises `ValueError`. In a tensor on a GPU, which is not waited for, it spoils the
        slot instead: see `extend`. The call never waits for the GPU's earlier work.
        """
        if not 0 <= (slot := expect_int("slot", slot)) < len(self._table):
            raise ValueError(f"slot must be from 0 to {len(self._table) - 1}, got {slot}")
        texts = self._on_device("prompt", prompt), self._on_device("output", output)
        counts = self._table.new_zeros(2, self._size + 3)  # as in `Start` of ops/history/args.h
        for own, ids in zip(counts, texts, strict=True):
            if len(ids):
                own.index_add_(0, ids.clamp(-2, self._size) + 2, own.new_ones(1).expand(len(ids)))
        launch("history", "start", (counts, slot, len(texts[1])), (self._table,), False)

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

    def _on_device(self, argument: str, tokens: Any) -> torch.Tensor:
        ids = _as_ids(argument, tokens)
        if ids.is_cuda:
            return ids.to(self._table.device)
        if len(wild := ids[(ids < -1) | (ids >= self._size)]):
            raise ValueError(
                f"{argument} must hold ids below {self._size} or -1, got {int(wild[0])}"
            )
        if self._table.is_cuda:
            # A copy from other memory would wait for the GPU. The caller may reuse its own at once.
            ids = torch.empty_like(ids, device="cpu", pin_memory=True).copy_(ids)
        return ids.to(self._table.device, non_blocking=True)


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
