"""One step: verifies each group of requests by its route, into one set of outputs."""

from collections.abc import Iterator

import numpy as np
import torch

from ..._launch.export import Export, Fields
from ..._launch.supplier import warm_up
from ..._ops.verify import RULES
from ..._types.logprobs import new_notes
from ..core.drafts import Teacher
from .faults import Faults
from .logprobs import Logprobs
from .part import Part, is_worth_splitting, parts_of
from .port import Batch, DraftRows, Masks, Output, SamplerOutput, Samplers, Stock
from .slots import (
    COPIED,
    NEEDS_Q,
    SAMPLES,
    VLLM_EDITS,
    VLLM_FILTERS,
    VLLM_SAMPLES,
    VLLM_SCORES,
    WE_EDIT,
    WE_FILTER,
    WE_SCORE,
    Slots,
    bits_of,
)

_VERIFY = Export("vllm", "vllm_verify")


class Step:
    """The outputs of one step, into which each group of requests writes its own rows."""

    def __init__(
        self,
        samplers: Samplers,
        slots: Slots,
        faults: Faults,
        batch: Batch,
        q: DraftRows,
        used: int,
        teacher: Teacher | None,
    ) -> None:
        """`used` has the bits of all the requests' routes."""
        self._samplers, self._slots, self._faults = samplers, slots, faults
        self._batch, self._q = batch, q
        self._teacher = None if q.ids is None else teacher
        self._tokens = batch.logits.new_empty(batch.size, batch.columns, dtype=torch.int64)
        self._counts = batch.logits.new_empty(batch.size, dtype=torch.int32)
        self._rejected = torch.empty_like(self._counts)
        self._masks: list[Masks] = []
        self._logprobs = None
        if used & (WE_SCORE | VLLM_SCORES):
            self._logprobs = Logprobs(samplers, slots, batch, used & VLLM_SCORES > 0)

    def verify_in_place(self, used: int, requests: torch.Tensor | None = None) -> None:
        """Verify the whole batch, or some of its requests, whose routes have these bits."""
        description = self._logprobs.description() if self._logprobs and used & WE_SCORE else None
        settings = self._settings_for(used)
        if self._teacher is not None and used & SAMPLES:
            settings |= self._teacher.lesson(len(self._batch.logits)) | {
                "teaches": self._slots.teaches
            }
        self._verify(settings, requests, None, description)

    def warm_up(self) -> None:
        """Call each kernel that such a batch can need, so that none is compiled while serving."""
        slots, first = self._slots, np.arange(self._batch.size) == 0
        with warm_up():
            description = Logprobs(self._samplers, slots, self._batch, False).description()
            for drafts in (0,) if self._q.ids is None else (0, NEEDS_Q | SAMPLES):
                for used in (drafts, drafts | WE_FILTER):
                    self.verify_in_place(used)
                    for part in self._parts(first, torch.float32):
                        self._verify(self._settings_for(used), part=part)
                self._verify(self._settings_for(drafts | WE_EDIT), description=description)

    def serve_by_route(self, routes: np.ndarray, stock: Stock) -> None:
        calls, slots = self._samplers.calls, self._slots
        in_place, edited = routes & COPIED == 0, routes & VLLM_EDITS > 0
        if in_place.any():
            self.verify_in_place(bits_of(routes[in_place]), slots.on_device(in_place.nonzero()[0]))
        for part in self._parts(edited, torch.float32):
            part.logits = calls.edit(part.logits, part.rows)
            self._verify(self._settings_for(bits_of(routes[edited])), part=part)
            del part  # before the next one is copied
        for part in self._parts(routes & VLLM_FILTERS > 0, torch.float32):
            part.logits = calls.scale_and_filter(calls.edit(part.logits, part.rows), part.rows)
            self._verify(slots.for_filtered_rows | self._q_for(bits_of(routes)), part=part)
            if self._logprobs is not None:
                self._logprobs.add(part)
            if self._samplers.state.returns_masks:
                counts = self._counts[part.requests]
                self._masks.append(calls.masks(part.logits, part.rows, counts, self._batch))
            del part
        if (for_stock := routes & VLLM_SAMPLES > 0).any():
            self._serve_with_stock(for_stock, stock)

    def score_raw(self, chosen: np.ndarray) -> None:
        """Score the chosen requests under the batch's own logits. This comes after any part."""
        batch, logprobs = self._batch, self._logprobs
        assert logprobs is not None
        if logprobs.is_blank() and not is_worth_splitting(batch, chosen):
            return logprobs.add_all(batch.logits, batch.row_slots)
        for part in self._parts(chosen, batch.logits.dtype):
            logprobs.add(part)

    def output(self) -> SamplerOutput:
        scores = self._logprobs.result() if self._logprobs else None
        own = Output(self._tokens, scores, self._counts, self._rejected)
        return self._samplers.calls.output(self._batch, own, self._masks)

    def _parts(self, chosen: np.ndarray, dtype: torch.dtype) -> Iterator[Part]:
        """Copy the chosen requests, in pieces no larger than vLLM allows its own copy to be."""
        most = self._samplers.calls.most_copied_rows
        return parts_of(self._batch, self._slots, chosen, dtype, most)

    def _settings_for(self, used: int) -> Fields:
        return self._slots.settings_for(used) | self._q_for(used)

    def _q_for(self, used: int) -> Fields:
        """A seeded request's text must not depend on the tuner, so our drafts for it are fixed."""
        q, is_ours = self._q, self._q.ids is not None
        if q.values is None or (is_ours and not used & NEEDS_Q):
            return {}
        return {
            "rule": RULES["block" if is_ours or self._samplers.uses_block_rule else "token"],
            "draft_temperature": self._slots.draft_temperature,
            "draft_invariant": self._slots.draft_invariant if is_ours else None,
            "draft_logits": q.values,
            "draft_ids": q.ids,
            "row_mapping": q.row_of_slot,
            "inverse_row_mapping": q.slot_of_row,
        }

    def _verify(
        self,
        settings: Fields,
        requests: torch.Tensor | None = None,
        part: Part | None = None,
        description: Fields | None = None,
    ) -> None:
        batch = self._batch
        fields = {
            **batch.fields,
            **settings,
            "prefill_len": self._slots.prefill_len,
            "sampled": self._tokens,
            "num_sampled": self._counts,
            "num_rejected": self._rejected,
            "faults": self._faults.tensor,
        }
        if part is not None:
            requests = part.requests
            fields |= {"logits": part.logits, "copy_rows": part.rows.cu_rows}
        if requests is not None:
            fields["requests"] = requests
        if self._logprobs is not None:
            fields["row_tokens"] = self._logprobs.row_tokens
        if description is not None:
            count = batch.size if requests is None else len(requests)
            fields |= description | {"notes": new_notes(batch.logits, count, batch.columns)}
        _VERIFY.launch(fields, writes_ours=True)

    def _serve_with_stock(self, chosen: np.ndarray, stock: Stock) -> None:
        batch = self._batch
        for part in self._parts(chosen, batch.logits.dtype):
            inputs = part.rows.as_input_batch(batch.inputs, batch.lengths[part.requests])
            own = Output.of(stock(part.logits, inputs))
            self._tokens.index_copy_(0, part.requests, own.tokens)
            self._counts.index_copy_(0, part.requests, own.counts)
            if self._logprobs is not None and own.scores is not None:
                self._logprobs.merge(part, own.scores)
        # A part's own count of rejected drafts would include its padding.
        self._counts, self._rejected = self._samplers.calls.count_again(self._counts, batch)
