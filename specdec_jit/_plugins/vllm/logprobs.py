"""Gathers the log-probabilities of a step in vLLM's layout, from our launch and from its code."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.sample.logprob import compute_topk_scores

from ..._logprobs import KINDS
from .part import Batch, Part

if TYPE_CHECKING:
    from .sampler import Plugin

# The last inputs and the last outputs of `verify` in engines/vllm/bind.cc.
Description = tuple[tuple[Any, ...], list[torch.Tensor]]


class Logprobs:
    """Of one step. The rows of requests that want none are left unwritten, and nothing reads them.

    Attributes:
        row_tokens: if vLLM's code is to score some requests, the token emitted at each row of
            logits, or 0, for the kernel to fill in.
    """

    def __init__(self, plugin: "Plugin", batch: Batch, is_scored: bool) -> None:
        self._sampler, self._slots, self._batch = plugin.sampler, plugin.slots, batch
        dimensions: Any = self._sampler.get_logprobs_dims(batch.inputs.idx_mapping_np) or (0, 0)
        self._top, self._chosen_ids = dimensions
        self._columns = 1 + max(self._top, self._chosen_ids)
        # One more row stands for the rows that pad a part.
        self._rows = len(batch.logits) + is_scored
        self.row_tokens: Any = None
        if is_scored:
            self.row_tokens = batch.logits.new_zeros(self._rows, dtype=torch.int64)
        self._tensors: list[torch.Tensor] = []

    def description(self) -> Description:
        """What our launch needs to fill in its requests' rows. This comes before all else."""
        top = min(self._top, self._slots.most_listed)
        ids, values, _ = self._allocate()
        if 1 + top < self._columns:
            ids.zero_(), values.fill_(-torch.inf)
        of = KINDS.index("raw" if self._sampler.logprobs_mode.startswith("raw") else "sampled")
        return (self._slots.is_described, of, top), self._tensors

    def add_raw(self, chosen: np.ndarray) -> None:
        """Score the chosen requests under the batch's own logits. This comes after any part."""
        logits, inputs = self._batch.logits, self._batch.inputs
        if not self._tensors and not self._batch.is_worth_splitting(chosen):
            self._add_all(logits, inputs.expanded_idx_mapping)
            return
        for part in self._batch.parts(chosen, logits.dtype):
            self.add(part)

    def add(self, part: Part) -> None:
        """Score a verified part under its logits as they now are."""
        if part.is_whole_batch:
            self._add_all(part.logits, part.row_slots)
            return
        self.merge(part, self._score(part.logits, self.row_tokens[part.sources], part.row_slots))

    def merge(self, part: Part, scores: LogprobsTensors) -> None:
        ids, values, ranks = scores[:3]
        if missing := self._columns - ids.shape[1]:
            ids = torch.nn.functional.pad(ids, (0, missing))
            values = torch.nn.functional.pad(values, (0, missing), value=-torch.inf)
        for whole, rows in zip(
            self._tensors or self._allocate(), (ids, values, ranks), strict=True
        ):
            whole.index_copy_(0, part.sources, rows)

    def result(self, is_adaptive: bool) -> LogprobsTensors:
        inputs, rows = self._batch.inputs, len(self._batch.logits)
        tensors = self._tensors if self._rows == rows else [x[:rows] for x in self._tensors]
        if rows == inputs.num_reqs:
            return LogprobsTensors(*tensors)
        if is_adaptive:
            return LogprobsTensors(*tensors, None, inputs.cu_num_logits.clone())
        return LogprobsTensors(*tensors, inputs.cu_num_logits_np.tolist())

    def _allocate(self) -> list[torch.Tensor]:
        ids = self._batch.logits.new_empty(self._rows, self._columns, dtype=torch.int64)
        self._tensors = [ids, torch.empty_like(ids, dtype=torch.float32), ids.new_empty(self._rows)]
        return self._tensors

    def _add_all(self, logits: torch.Tensor, slots: torch.Tensor) -> None:
        self._tensors = list(self._score(logits, self.row_tokens[:-1], slots)[:3])

    def _score(self, logits: torch.Tensor, tokens: torch.Tensor, slots: torch.Tensor) -> Any:
        return compute_topk_scores(
            logits,
            self._top,
            tokens,
            logprob_token_ids_state=self._sampler.logprob_token_ids_state,
            expanded_idx_mapping=slots,
            max_per_req_token_ids=self._chosen_ids,
            logits_mode=self._sampler.logprobs_mode.endswith("logits"),
        )
