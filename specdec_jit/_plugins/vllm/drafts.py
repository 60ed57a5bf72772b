"""Draws vLLM's probabilistic drafts with `propose`, and keeps short lists for its dense cache."""

import os
from typing import Any

import torch

from ..._kernels import library
from ..._launch import launch
from ..._ops.verify import drafting_code
from ..._sampling import unbound
from ..._sparse import LONGEST_LIST, USUAL_KEEP, SparseProbs
from .port import DraftRows, Speculator

KEEP = "SPECDEC_JIT_DRAFT_KEEP"
_ONE_CHILD = 1, drafting_code("with_replacement")


def keep_setting() -> int:
    """How many tokens a draft's q has. 0 leaves the drafting to vLLM."""
    text = os.environ.get(KEEP) or str(USUAL_KEEP)
    if not (text.isdecimal() and int(text) <= LONGEST_LIST):
        raise ValueError(f"{KEEP} must be a number from 0 to {LONGEST_LIST}, got {text!r}")
    return int(text)


class Drafter:
    def __init__(self, speculator: Speculator, settings: Any, vocabulary_size: int) -> None:
        """`settings` has the draft temperature, the filters and the seed of each slot."""
        self._speculator, self._settings, self._size = speculator, settings, vocabulary_size
        slots, device = len(settings.temperature), settings.temperature.device
        self._q = SparseProbs.empty(slots, speculator.steps, keep_setting(), device)
        library("propose", device).finish_loading()

    def install(self) -> None:
        self._speculator.install(DraftRows(self._q.probs, ids=self._q.ids), self._draw)

    def _draw(
        self, logits: torch.Tensor, positions: torch.Tensor, slots: torch.Tensor, step: torch.Tensor
    ) -> torch.Tensor:
        """This is captured in vLLM's graphs, so one kernel serves requests of all kinds."""
        rows = logits if logits.shape[1] <= self._size else logits[:, : self._size]
        tokens = logits.new_empty(len(logits), 1, dtype=torch.int64)
        _, settings = unbound(self._settings._replace(offset=positions))
        inputs = (
            rows, None, None, None, None, slots, *settings, None, None, self._q.ids.shape[2],
            *_ONE_CHILD, step, True,
        )  # fmt: skip
        launch("propose", "propose_padded", inputs, (tokens, *self._q), True)
        return tokens.view(-1)
