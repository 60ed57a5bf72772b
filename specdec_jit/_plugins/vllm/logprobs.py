"""Gathers the log-probabilities of a step in vLLM's layout, from our launch and from its code."""

from typing import Any

import torch

from ..._launch.export import Fields
from ..._types.logprobs import KINDS
from .part import Part
from .port import Batch, Samplers, Scores
from .slots import Slots


class Logprobs:
    """Of one step. The rows of requests that want none are left unwritten, and nothing reads them.

    Attributes:
        row_tokens: if vLLM's code is to score some requests, the token emitted at each row of
            logits, or 0, for the kernel to fill in.
    """

    def __init__(self, samplers: Samplers, slots: Slots, batch: Batch, vllm_scores: bool) -> None:
        self._samplers, self._slots, self._batch = samplers, slots, batch
        self._top, self._chosen_ids = samplers.calls.listed_counts(batch)
        self._columns = 1 + max(self._top, self._chosen_ids)
        # One more row stands for the rows that pad a part.
        self._rows = len(batch.logits) + vllm_scores
        self.row_tokens: Any = None
        if vllm_scores:
            self.row_tokens = batch.logits.new_zeros(self._rows, dtype=torch.int64)
        self._scores: Scores = ()

    def is_blank(self) -> bool:
        return not self._scores

    def description(self) -> Fields:
        """What our launch needs to fill in its requests' rows. This comes before all else."""
        top = min(self._top, self._slots.most_listed)
        ids, values, ranks = self._allocate()
        if 1 + top < self._columns:
            ids.zero_(), values.fill_(-torch.inf)
        is_raw = self._samplers.state.logprobs_mode.startswith("raw")
        return {
            "is_described": self._slots.is_scored,
            "logprobs_of": KINDS["raw" if is_raw else "sampled"],
            "top": top,
            "logprob_token_ids": ids,
            "logprobs": values,
            "selected_token_ranks": ranks,
        }

    def add_all(self, logits: torch.Tensor, row_slots: torch.Tensor) -> None:
        self._scores = self._score(logits, self.row_tokens[:-1], row_slots)

    def add(self, part: Part) -> None:
        """Score a verified part under its logits as they now are."""
        if part.is_whole_batch:
            self.add_all(part.logits, part.rows.row_slots)
            return
        tokens = self.row_tokens[part.sources]
        self.merge(part, self._score(part.logits, tokens, part.rows.row_slots))

    def merge(self, part: Part, scores: Scores) -> None:
        ids, values, ranks = scores
        if missing := self._columns - ids.shape[1]:
            ids = torch.nn.functional.pad(ids, (0, missing))
            values = torch.nn.functional.pad(values, (0, missing), value=-torch.inf)
        for whole, rows in zip(self._scores or self._allocate(), (ids, values, ranks), strict=True):
            whole.index_copy_(0, part.sources, rows)

    def result(self) -> Scores:
        rows = len(self._batch.logits)
        return self._scores if self._rows == rows else [x[:rows] for x in self._scores]

    def _allocate(self) -> Scores:
        ids = self._batch.logits.new_empty(self._rows, self._columns, dtype=torch.int64)
        self._scores = ids, torch.empty_like(ids, dtype=torch.float32), ids.new_empty(self._rows)
        return self._scores

    def _score(self, logits: torch.Tensor, tokens: torch.Tensor, slots: torch.Tensor) -> Scores:
        return self._samplers.calls.score(logits, tokens, slots, self._top, self._chosen_ids)
