"""The tokens that penalties count, kept on the device."""

from collections.abc import Sequence
from typing import Any

import torch

from .._launch.checks import expect_int, expect_vocabulary_size
from .._launch.export import Export
from .._launch.gate import expect_ids, expect_main
from .._types.history import HistoryTable, uninitialised_table

_START, _EXTEND = Export("history", "start_history"), Export("history", "extend_history")
_MOST_ROWS = _MOST_COLUMNS = 2**16

Tokens = Sequence[int] | torch.Tensor


class TokenHistory(HistoryTable):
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
        slots, size = expect_int("slots", slots), expect_vocabulary_size(vocabulary_size)
        if slots < 1:
            raise ValueError(f"slots must be at least 1, got {slots}")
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
        fields = {"counts": counts, "slot": slot, "output_length": len(texts[1])}
        _START.launch(fields | {"history": self._table})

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
        fields = {"tokens": tokens, "slots": slots, "vocabulary_size": self._size}
        _EXTEND.launch(fields | {"history": self._table, "status": status})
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
