"""One step: verifies each group of requests by its route, into one set of outputs."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from vllm.v1.worker.gpu.input_batch import get_num_sampled_and_rejected
from vllm.v1.worker.gpu.metrics.logits import get_num_nans
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from ..._launch import launch
from ..._logprobs import new_notes
from ..._variants import warm_up
from .drafts import DraftLists
from .logprobs import Description, Logprobs
from .part import Batch, Part, upload
from .slots import ADJUSTED, COPIED, DESCRIBED, EDITED, FILTERS, PROCESSED, SCORED, STOCK, bits_of

if TYPE_CHECKING:
    from .sampler import Plugin

# vLLM's own sampler, given the logits and an `InputBatch`.
Stock = Callable[[torch.Tensor, Any], SamplerOutput]


def _q_of(cache: Any) -> tuple[Any, ...]:
    """The values, each slot's row, the ids if they are lists, and each row's slot."""
    if cache is None:
        return None, None, None, None
    if isinstance(cache, DraftLists):
        return cache.q.probs, None, cache.q.ids, None
    owners = None if cache.row_mapping is None else cache.inverse_row_mapping
    return cache.values, cache.row_mapping, None, owners


class Step:
    """The outputs of one step, into which each group of requests writes its own rows."""

    def __init__(self, plugin: "Plugin", batch: Batch, draft_cache: Any, used: int) -> None:
        """`used` has the bits of all the requests' routes."""
        self._plugin, self._batch, self._draft_cache = plugin, batch, draft_cache
        logits, requests = batch.logits, batch.inputs.num_reqs
        self._sampled = logits.new_empty(requests, batch.columns, dtype=torch.int64)
        self._num_sampled = logits.new_empty(requests, dtype=torch.int32)
        self._num_rejected = torch.empty_like(self._num_sampled)
        self.logprobs = None
        if used & (DESCRIBED | SCORED):
            self.logprobs = Logprobs(plugin, batch, is_scored=used & SCORED > 0)

    def verify_in_place(self, used: int, requests: torch.Tensor | None = None) -> None:
        """Verify the whole batch, or some of its requests, whose routes have these bits."""
        description = self.logprobs.description() if self.logprobs and used & DESCRIBED else None
        self._verify(self._plugin.slots.settings_for(used), requests, None, description)

    def warm_up(self) -> None:
        """Call each kernel that such a batch can need, so that none is compiled while serving."""
        slots, first = self._plugin.slots, np.arange(self._batch.inputs.num_reqs) == 0
        with warm_up():
            for used in (0, FILTERS):
                self.verify_in_place(used)
                for part in self._batch.parts(first, torch.float32):
                    self._verify(slots.settings_for(used), part=part)
            description = Logprobs(self._plugin, self._batch, is_scored=False).description()
            self._verify(slots.settings_for(ADJUSTED), description=description)

    def serve_by_route(self, routes: np.ndarray, stock: Stock) -> None:
        batch, sampler, slots = self._batch, self._plugin.sampler, self._plugin.slots
        in_place, edited = routes & COPIED == 0, routes & EDITED > 0
        if in_place.any():
            requests = upload(in_place.nonzero()[0], batch.logits.device)
            self.verify_in_place(bits_of(routes[in_place]), requests)
        for part in batch.parts(edited, torch.float32):
            part.edit(sampler)
            self._verify(slots.settings_for(bits_of(routes[edited])), part=part)
            del part  # before the next one is copied
        for part in batch.parts(routes & PROCESSED > 0, torch.float32):
            part.edit(sampler)
            part.scale_and_filter(sampler.sampling_states)
            self._verify(slots.processed, part=part)
            assert self.logprobs is not None
            self.logprobs.add(part)
            del part
        if (for_stock := routes & STOCK > 0).any():
            self._serve_with_stock(for_stock, stock)

    def _verify(
        self,
        settings: Any,
        requests: torch.Tensor | None = None,
        part: Part | None = None,
        description: Description | None = None,
    ) -> None:
        plugin, slots, cache = self._plugin, self._plugin.slots, self._draft_cache
        logits, cu_rows = self._batch.logits, None
        if part is not None:
            logits, requests, cu_rows = part.logits, part.requests, part.cu_rows
        block = cache is not None and plugin.rejection_sampler.use_block_verification
        lengths = slots.list_lengths if settings is slots.adjusted else None
        described: Any
        asked, described = description or ((None,), ())
        if described:
            count = self._batch.inputs.num_reqs if requests is None else len(requests)
            described = *described, new_notes(logits, count, self._batch.columns)
        inputs = (
            logits, *self._batch.tensors, requests, cu_rows, self._batch.columns, block, *settings,
            None, *_q_of(cache), slots.temperature, lengths, *asked,
        )  # fmt: skip
        outputs = (
            self._sampled, self._num_sampled, self._num_rejected,
            self.logprobs and self.logprobs.row_tokens, plugin.faults.tensor, *described,
        )  # fmt: skip
        launch("vllm", "verify", inputs, outputs, True)

    def _serve_with_stock(self, chosen: np.ndarray, stock: Stock) -> None:
        for part in self._batch.parts(chosen, self._batch.logits.dtype):
            own = stock(part.logits, part.as_input_batch())
            self._sampled.index_copy_(0, part.requests, own.sampled_token_ids)
            self._num_sampled.index_copy_(0, part.requests, own.num_sampled)
            if self.logprobs is not None and own.logprobs_tensors is not None:
                self.logprobs.merge(part, own.logprobs_tensors)
        # A part's own count of rejected drafts would include its padding.
        inputs, prefill_len = self._batch.inputs, self._plugin.sampler.req_states.prefill_len.gpu
        self._num_sampled, self._num_rejected = get_num_sampled_and_rejected(
            self._num_sampled,
            inputs.seq_lens,
            inputs.cu_num_logits,
            inputs.idx_mapping,
            prefill_len,
        )

    def output(self) -> SamplerOutput:
        plugin, logprobs = self._plugin, None
        if self.logprobs is not None:
            is_adaptive = getattr(plugin.rejection_sampler, "enable_adaptive_verification", False)
            logprobs = self.logprobs.result(is_adaptive)
        num_nans = get_num_nans(self._batch.logits) if plugin.sampler.compute_nans else None
        return SamplerOutput(
            self._sampled, logprobs, num_nans, self._num_sampled, self._num_rejected
        )
