"""A worker's sampler and its rejection sampler: how they are checked, tried and replaced."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from ...core import guard
from ...core.engine import Unsupported
from . import names
from .batch import Batch, DraftLists, DraftRows, InputBatch, SamplerOutput, Stock
from .calls import Calls
from .names import KNOWN, VLLM
from .state import State

# Our sampler. It returns None for a step that it leaves to vLLM's.
Serve = Callable[[Batch, DraftRows, Stock], SamplerOutput | None]


class Samplers:
    def __init__(self, runner: Any) -> None:
        self._sampler, self._verifier = sampler, verifier = runner.sampler, runner.rejection_sampler
        self._check_options()
        self.state = State(sampler)
        self._check_attributes(runner.vllm_config)
        self.calls = Calls(sampler, bool(verifier and verifier.enable_adaptive_verification))
        self.logits_dtype: torch.dtype = runner.vllm_config.model_config.head_dtype
        self.drafts: int = verifier.num_speculative_steps if verifier else 0
        self.uses_block_rule = bool(verifier and verifier.use_block_verification)
        cache = getattr(runner.speculator, "draft_logits", None)
        self.has_dense_cache = DraftRows.of(cache).values is not None

        guard.expect_names(resolve_name(names.BATCH), KNOWN[names.BATCH])
        attrgetter("apply_staged_writes")(sampler)
        self._batch_fields = guard.Reads(VLLM.log, resolve_name(names.BATCH))
        self._admission = guard.Parameters(VLLM.log, sampler.add_request, "req_idx sampling_params")
        self._sampling = guard.Parameters(VLLM.log, sampler.__call__, "logits input_batch")
        self._verification = self._sampling
        if verifier is not None:
            needed = "logits input_batch draft_logits"
            self._verification = guard.Parameters(VLLM.log, verifier.__call__, needed)

    def has_unknowns(self) -> bool:
        """Whether a step could use something that only vLLM's own sampler knows."""
        fields = self.state.request_fields, self._batch_fields
        parameters = self._admission, self._sampling, self._verification
        return any(own.defaults for own in (*fields, *parameters)) or not self.calls.can_edit

    def _check_options(self) -> None:
        """With one of these options, every request would need vLLM's own sampler."""
        sampler, verifier, mode = self._sampler, self._verifier, self._sampler.logprobs_mode
        options = {
            f"logprobs_mode {mode}": mode not in names.LOGPROBS_MODES,
            "use_fp64_gumbel": sampler.use_fp64_gumbel,
            # The trial does not compare masks. vLLM offers them only in this mode.
            "return_sampling_mask in this release": sampler.return_sampling_mask
            and not (mode == "processed_logprobs" and VLLM.is_tested()),
            "synthetic acceptance": verifier and verifier.synthetic_conditional_rates is not None,
            "FLy verification": verifier and verifier.fly_window_size > 0,
        }
        for option, is_used in options.items():
            if is_used:
                raise Unsupported(f"it does not support {option}", "Start without that option")

    def _check_attributes(self, config: Any) -> None:
        def parts(sampler: Any, verifier: Any) -> dict[str, Any]:
            keys = names.SAMPLER, names.STATES, names.BIASES, names.PENALTIES, names.VERIFIER
            found = sampler, sampler.sampling_states, *sampler.logits_processors[:2], verifier
            return {key: part for key, part in zip(keys, found, strict=True) if part is not None}

        @functools.cache
        def plain_parts() -> dict[str, Any]:
            plain, state = guard.at_defaults(config, names.FOLLOWED_OPTIONS.split()), self.state
            sampler = resolve_name(names.SAMPLER)(
                *(plain, state.slots, state.vocabulary_size, state.device),
                req_states=self._sampler.req_states,
                logprobs_mode=state.logprobs_mode,
                num_speculative_tokens=self._sampler.num_speculative_tokens,
            )
            make = resolve_name(names.VERIFIER)
            verifier = self._verifier and make(sampler, plain.speculative_config, state.device)
            return parts(sampler, verifier)

        guard.expect_plain_state(parts(self._sampler, self._verifier), KNOWN, plain_parts)

    def install(
        self, plugin: object, admit: Callable[[], None], serve: Serve, leave: Callable[[int], None]
    ) -> None:
        """Give the two samplers subclasses of their own, so that all else about them stays.

        `leave` gets the number of requests in each step that is left to vLLM as a whole.
        """
        port, state = self, self.state
        stock_sampler: Any = type(self._sampler)
        stock_verifier: Any = type(self._verifier)

        def offer(given: dict[str, Any] | None, columns: int, stock: Any) -> SamplerOutput | None:
            if given is None or port._batch_fields.are_set_in(given["input_batch"]):
                return None
            return serve(
                Batch(given["logits"], given["input_batch"], columns),
                DraftRows.of(given.get("draft_logits")),
                lambda logits, inputs: stock(**given | {"logits": logits, "input_batch": inputs}),
            )

        def run(
            parameters: guard.Parameters, columns: int, stock: Any, args: Any, keywords: Any
        ) -> SamplerOutput:
            if output := offer(parameters.read(args, keywords), columns, stock):
                return output
            leave(parameters.bind(args, keywords)["input_batch"].num_reqs)
            return stock(*args, **keywords)

        class Sampler(stock_sampler):
            specdec_jit = plugin

            def add_request(self, req_idx: int, *args: Any, **keywords: Any) -> Any:
                given = port._admission.read((req_idx, *args), keywords)
                is_known = given and not state.request_fields.are_set_in(given["sampling_params"])
                state.is_unknown[req_idx] = not is_known
                return super().add_request(req_idx, *args, **keywords)

            def apply_staged_writes(self, *args: Any, **keywords: Any) -> None:
                super().apply_staged_writes(*args, **keywords)
                admit()

            def __call__(self, *args: Any, **keywords: Any) -> SamplerOutput:
                return run(port._sampling, 1, super().__call__, args, keywords)

        state.watch_admissions()
        self._sampler.__class__ = Sampler
        if self._verifier is None:
            return

        class RejectionSampler(stock_verifier):
            def __call__(self, *args: Any, **keywords: Any) -> SamplerOutput:
                stock = functools.partial(_without_lists, super().__call__)
                return run(port._verification, port.drafts + 1, stock, args, keywords)

        self._verifier.__class__ = RejectionSampler

    # The rest is for a trial, which comes before `install`.

    @contextmanager
    def made_up_requests(
        self, settings: list[dict[str, Any]], prompt: list[int], output: list[int], mode: str
    ) -> Iterator[np.ndarray]:
        """Admit them under this `logprobs_mode`, and yield their slots."""
        requests, slots = self._sampler.req_states, []
        with self.state.watch_admissions() as undo:
            undo.enter_context(mock.patch.object(self._sampler, "logprobs_mode", mode))
            for n, own in enumerate(settings):
                name = f"specdec_jit {n}"
                requests.add_request(name, len(prompt), prompt + output, 0, 16)
                undo.callback(requests.remove_request, name)
                slots.append(requests.req_id_to_index[name])
                self._sampler.add_request(slots[-1], resolve_name(names.REQUEST)(**own))
            requests.apply_staged_writes()
            self._sampler.apply_staged_writes()
            yield np.array(slots)

    def blank_batch(self) -> InputBatch:
        return self._batch_fields.stand_in()

    def own_sampler(self, columns: int, q: DraftRows) -> Stock:
        cache = None if q.values is None else SimpleNamespace(values=q.values, row_mapping=None)
        fields = guard.Unknowns.of(VLLM.log, resolve_name(names.OUTPUT), KNOWN[names.OUTPUT])

        def stock(logits: Tensor, inputs: InputBatch) -> SamplerOutput:
            if columns == 1:
                output = self._sampler(logits=logits, input_batch=inputs)
            else:
                output = self._verifier(logits=logits, input_batch=inputs, draft_logits=cache)
            if fields.are_set_in(output):
                raise Unsupported("its SamplerOutput holds more")
            return output

        return stock


def _without_lists(stock: Callable[..., SamplerOutput], *args: Any, **keywords: Any) -> Any:
    """vLLM cannot read our lists, but it verifies any draft exactly as a fixed one."""

    def readable(value: Any) -> Any:
        return None if isinstance(value, DraftLists) else value

    return stock(*map(readable, args), **{name: readable(x) for name, x in keywords.items()})
