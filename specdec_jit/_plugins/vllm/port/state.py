"""What vLLM's sampler keeps for each request slot."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from pkgutil import resolve_name
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from ...core import guard
from ...core.engine import Unsupported
from . import names


class Needs(NamedTuple):
    """What the request in each slot asks for, beyond its numbers."""

    biases: np.ndarray  # or a minimum length
    penalties: np.ndarray
    overwrites: np.ndarray  # allowed ids, bad words or a thinking budget
    thinking_budget: np.ndarray
    other_edits: np.ndarray
    any_processing: np.ndarray
    top_logprobs: np.ndarray  # how many, or -1 for no log-probabilities at all
    chosen_logprobs: np.ndarray
    own_sampler: np.ndarray  # for a watermark or a replayed trace
    seed: np.ndarray
    unknown: np.ndarray


class State:
    def __init__(self, sampler: Any) -> None:
        self._sampler, self._states = sampler, sampler.sampling_states
        self._requests = requests = sampler.req_states
        self._biases, self._penalties = biases, penalties = sampler.logits_processors[:2]
        # Our launch stands in for the first two processors, and applies their edits in this order.
        if [type(biases), type(penalties)] != [*map(resolve_name, (names.BIASES, names.PENALTIES))]:
            raise Unsupported("its first logits processors are not the biases and the penalties")
        request = resolve_name(names.REQUEST)
        self.request_fields = guard.Unknowns.of(
            names.VLLM.log, request, names.KNOWN[names.REQUEST], plain=request()
        )

        self.slots: int = requests.max_num_reqs
        self.vocabulary_size: int = requests.vocab_size
        self.device: torch.device = requests.device
        self.request_ids: dict[int, str] = requests.index_to_req_id
        self.has_own_draws = hasattr(sampler, "watermarking") or bool(sampler.trace_replay_state)
        self.returns_masks: bool = sampler.return_sampling_mask
        self.is_batch_invariant = bool(resolve_name("vllm.envs").VLLM_BATCH_INVARIANT)

        self.bias_ids: Tensor = biases.logit_bias_token_ids.gpu
        self.bias_values: Tensor = biases.logit_bias.gpu
        self.stop_tokens: Tensor = biases.stop_token_ids.gpu
        self.texts: Tensor = requests.all_token_ids.gpu
        self.text_lengths: Tensor = requests.total_len.gpu
        # vLLM fills these two when it admits a penalised request.
        self.output_counts: Tensor = penalties.output_bin_counts
        self.prompt_bits: Tensor = penalties.prompt_bin_mask

        self._editors = [*sampler.logits_processors, sampler.thinking_budget_state]
        self._edits = np.zeros((len(self._editors), self.slots), bool)
        # The trial does not show what these processors do to logits of 16 bits.
        self.knows_overwrites = names.VLLM.is_tested()
        self._is_new = np.zeros(self.slots, bool)
        self.is_unknown = np.zeros(self.slots, bool)

    @property
    def logprobs_mode(self) -> str:
        return self._sampler.logprobs_mode

    def numbers(self) -> dict[str, np.ndarray]:
        """Each slot's settings, on the host. A `top_k` that is off is the vocabulary's size."""
        states, biases, penalties = self._states, self._biases, self._penalties
        return {
            "seed": states.seeds.np,
            "temperature": states.temperature.np,
            "draft_temperature": getattr(states, "draft_temperature", states.temperature).np,
            "top_k": states.top_k.np,
            "top_p": states.top_p.np,
            "min_p": states.min_p.np,
            "prefill_len": self._requests.prefill_len.np,
            "repetition_penalty": penalties.repetition_penalty.np,
            "presence_penalty": penalties.presence_penalty.np,
            "frequency_penalty": penalties.frequency_penalty.np,
            "min_tokens": biases.min_lens.np,  # with those of the prompt
            "bias_count": biases.num_logit_bias.np,
            "stop_count": biases.num_stop_token_ids.np,
        }

    def needs(self) -> Needs:
        sampler, biases, states = self._sampler, self._biases, self._states
        # Where a grammar allows only stop tokens, vLLM lifts the minimum length.
        others = biases.restore_when_all_masked.np > 0
        allows_some, lists = biases.num_allowed_token_ids.np > 0, self._edits[0]
        overwrites = allows_some | self._edits[-1]
        if self.knows_overwrites:
            overwrites |= self._edits[2]
            others |= self._edits[3:-1].any(0)
            lists = lists & (biases.num_logit_bias.np + biases.num_stop_token_ids.np > 0)
        else:
            others |= overwrites | self._edits[2:].any(0)
        own_sampler = np.zeros_like(others)
        if hasattr(sampler, "watermarking"):
            own_sampler |= sampler.watermarking.np & (states.temperature.np != 0)
        if sampler.trace_replay_state is not None:
            own_sampler |= sampler.trace_replay_state.trace_len.np > 0
        return Needs(
            biases=lists,
            penalties=self._edits[1],
            overwrites=overwrites,
            thinking_budget=self._edits[-1],
            other_edits=others,
            any_processing=sampler.needs_logits_processing,
            top_logprobs=states.num_logprobs,
            chosen_logprobs=sampler.logprob_token_ids_state.num_token_ids.np > 0,
            own_sampler=own_sampler,
            seed=states.seeds_set,
            unknown=self.is_unknown,
        )

    def watch_admissions(self) -> ExitStack:
        """A processor says only on admission whether it edits a request, so note its answer."""

        def add_request(
            add: Callable[..., bool], edits: np.ndarray, req_idx: int, *args: Any, **keywords: Any
        ) -> bool:
            edits[req_idx] = answer = add(req_idx, *args, **keywords)
            self._is_new[req_idx] = True
            return answer

        with ExitStack() as patches:
            for editor, edits in zip(self._editors, self._edits, strict=True):
                watcher = functools.partial(add_request, editor.add_request, edits)
                patches.enter_context(mock.patch.object(editor, "add_request", watcher))
            return patches.pop_all()

    def take_new_slots(self) -> np.ndarray:
        """Return which slots have got a request since the last call."""
        is_new, self._is_new = self._is_new, np.zeros_like(self._is_new)
        return is_new
