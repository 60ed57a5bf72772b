"""Serves vLLM's steps, from raw logits to its `SamplerOutput`."""

import functools

import numpy as np

from ..._launch.libraries import library
from ..._ops.drafter_heads import Heads
from ..core.counters import ENGINE, MIXED, PLUGIN, Counters
from ..core.drafts import drafting_work
from .drafts import Drafter
from .faults import Faults
from .part import is_worth_splitting
from .port import Batch, DraftProcessors, DraftRows, SamplerOutput, Samplers, Speculator, Stock
from .slots import (
    COPIED,
    UNKNOWN,
    VLLM_FILTERS,
    VLLM_OVERWRITES,
    VLLM_SAMPLES,
    VLLM_SCORES,
    WE_PENALISE,
    Slots,
    bits_of,
    settle_overwrites,
)
from .step import Step


class Plugin:
    """Making one loads the kernels and changes nothing. `install` then cannot fail."""

    def __init__(
        self,
        samplers: Samplers,
        speculator: Speculator | None,
        processors: DraftProcessors | None,
        heads: Heads,
    ) -> None:
        """`speculator` is None if it is to go on drawing its own drafts."""
        self.samplers, state = samplers, samplers.state
        library("vllm", state.device).finish_loading()
        self._processors, self.heads = processors, heads
        self.faults, self.counters = Faults(samplers), Counters()
        self.slots = Slots(samplers)
        self._drafter = None
        # A watermark and a replayed trace are for vLLM's own drafts.
        if speculator is not None and not state.has_own_draws:
            self._drafter = Drafter(speculator, state, self.slots, heads)
        self.teacher = self._drafter.teacher if self._drafter else None
        self.work = "samples tokens and " + drafting_work(bool(self._drafter), bool(self.teacher))
        self._is_warming_up = False

    def install(self) -> None:
        self._is_warming_up = True
        leave = functools.partial(self.counters.add, ENGINE)
        self.samplers.install(self, self.slots.update, self.serve, leave)
        if self._drafter is not None:
            self._drafter.install()
        if self._processors is not None:
            self._processors.install(self.heads)

    def end_warm_up(self) -> None:
        self.faults.clear()  # the logits of the warm-up mean nothing
        if self.teacher is not None:
            self.teacher.forget()
        self._is_warming_up = False

    def serve(self, batch: Batch, q: DraftRows, stock: Stock) -> SamplerOutput | None:
        """Return None to leave the whole step to vLLM's own sampler."""
        routes = self.slots.routes[batch.slots_np]
        used = bits_of(routes)
        if self._is_warming_up:
            self._warm_up(batch, q, stock)
        else:
            self.faults.report()
            self.heads.note_step()
        if used & UNKNOWN:
            return None
        if used & VLLM_SAMPLES and (
            self.samplers.state.returns_masks
            or not is_worth_splitting(batch, routes & VLLM_SAMPLES > 0)
        ):
            return None

        if used & VLLM_OVERWRITES:
            if settle_overwrites(routes):
                self.samplers.calls.overwrite(batch.logits, batch)
            used = bits_of(routes)
        if used & WE_PENALISE:
            self.slots.penalties.catch_up(batch.slots)
        step = Step(self.samplers, self.slots, self.faults, batch, q, used, self.teacher)
        if used & COPIED:
            step.serve_by_route(routes, stock)
        else:
            step.verify_in_place(used)
        if used & VLLM_SCORES:
            step.score_raw(routes & (VLLM_SCORES | VLLM_FILTERS | VLLM_SAMPLES) == VLLM_SCORES)
        self._count(routes, used)
        return step.output()

    def _count(self, routes: np.ndarray, used: int) -> None:
        vllms = shared = 0
        if used & (COPIED | VLLM_SCORES):
            vllms = int(np.count_nonzero(routes & VLLM_SAMPLES))
            shared = int(np.count_nonzero(routes & (COPIED | VLLM_SCORES))) - vllms
            self.counters.add(ENGINE, vllms)
            self.counters.add(MIXED, shared)
        self.counters.add(PLUGIN, len(routes) - vllms - shared)

    def _warm_up(self, batch: Batch, q: DraftRows, stock: Stock) -> None:
        Step(self.samplers, self.slots, self.faults, batch, q, 0, self.teacher).warm_up()
        if self.samplers.state.knows_overwrites:
            self.samplers.calls.overwrite(batch.logits.clone(), batch, warms_up=True)
        if self.samplers.state.has_own_draws or self.samplers.has_unknowns():
            stock(batch.logits, batch.inputs)  # so that it too is compiled, and its memory counted
