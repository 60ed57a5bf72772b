"""Serves vLLM's steps, from raw logits to its `SamplerOutput`."""

from typing import Any

import torch
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from ..._kernels import library
from .drafts import DraftLists
from .faults import Faults
from .part import Batch
from .slots import COPIED, PENALISED, PROCESSED, SCORED, STOCK, Slots, bits_of
from .step import Step, Stock


class Plugin:
    """Making one loads the kernels and changes nothing. `install` then cannot fail."""

    def __init__(self, sampler: Any, rejection_sampler: Any, speculator: Any) -> None:
        """`speculator` is None unless it samples its drafts, and the plugin could do that."""
        self.sampler, self.rejection_sampler = sampler, rejection_sampler
        self.faults = Faults(sampler.req_states)
        self.slots = Slots(sampler)
        self.drafts = None
        # vLLM's own rejection sampler needs the dense cache.
        if speculator is not None and not self.slots.may_need_stock:
            self.drafts = DraftLists(
                speculator, self.slots.for_drafts, sampler.req_states.vocab_size
            )
        self.is_warming_up = True
        library("vllm", self.slots.temperature.device).finish_loading()

    def install(self) -> None:
        """Give the two samplers subclasses of their own, so that all else about them stays."""
        plugin = self
        stock_sampler: Any = type(self.sampler)
        stock_verifier: Any = type(self.rejection_sampler)

        class Sampler(stock_sampler):
            specdec_jit = plugin

            def apply_staged_writes(self) -> None:
                super().apply_staged_writes()
                plugin.slots.update()

            def __call__(self, logits: torch.Tensor, input_batch: Any) -> SamplerOutput:
                return plugin.serve(logits, input_batch, 0, None, super().__call__)

        self.slots.watch_processors()
        self.sampler.__class__ = Sampler
        if self.rejection_sampler is None:
            return

        class RejectionSampler(stock_verifier):
            def __call__(
                self, logits: torch.Tensor, input_batch: Any, draft_logits: Any = None
            ) -> SamplerOutput:
                def stock(logits: torch.Tensor, inputs: Any) -> SamplerOutput:
                    return stock_verifier.__call__(self, logits, inputs, draft_logits)

                drafts = self.num_speculative_steps
                return plugin.serve(logits, input_batch, drafts, draft_logits, stock)

        self.rejection_sampler.__class__ = RejectionSampler
        if self.drafts is not None:
            self.drafts.install()

    def end_warm_up(self) -> None:
        self.faults.clear()  # the logits of the warm-up mean nothing
        self.is_warming_up = False

    def serve(
        self, logits: torch.Tensor, inputs: Any, drafts: int, draft_cache: Any, stock: Stock
    ) -> SamplerOutput:
        routes = self.slots.routes[inputs.idx_mapping_np]
        used = bits_of(routes)
        batch = Batch(logits, inputs, self.slots.prefill_len, drafts + 1)
        if self.is_warming_up:
            Step(self, batch, draft_cache, 0).warm_up()
        else:
            self.faults.report()
        if used & STOCK and not batch.is_worth_splitting(routes & STOCK > 0):
            return stock(logits, inputs)
        if self.slots.may_need_stock and self.is_warming_up:
            stock(logits, inputs)  # so that it too is compiled, and its memory counted

        if used & PENALISED:
            self.slots.penalties.catch_up(inputs.idx_mapping)
        step = Step(self, batch, draft_cache, used)
        if used & COPIED:
            step.serve_by_route(routes, stock)
        else:
            step.verify_in_place(used)
        if step.logprobs is not None and used & SCORED:
            step.logprobs.add_raw(routes & (SCORED | PROCESSED | STOCK) == SCORED)
        return step.output()
