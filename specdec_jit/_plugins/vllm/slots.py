"""What the plugin keeps for each of vLLM's request slots: its settings, and the route it takes."""

import math
from typing import Any

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d

from ..._logprobs import MOST_LISTED
from ..._sampling import Sampling, settings_of
from .penalties import Penalties

# A request's route is a set of these bits. With none of the first three, it is verified in place.
EDITED = 1  # vLLM's logits processors edit a float32 copy of its rows first
PROCESSED = 2  # its log-probabilities describe such a copy, which vLLM also scales and filters
STOCK = 4  # vLLM's own sampler draws its tokens
FILTERS = 8
ADJUSTED = 16  # our launch applies its penalties, biases or minimum length
PENALISED = 32  # it is adjusted, and needs its history for that
DESCRIBED = 64  # our second launch gives its log-probabilities
SCORED = 128  # vLLM's code gives them
COPIED = EDITED | PROCESSED | STOCK

_FILTERS = "top_k", "top_p", "min_p"
_PENALTIES = "repetition_penalty", "presence_penalty", "frequency_penalty"

_RECORD = np.dtype(
    [
        ("seed", np.int64),
        ("temperature", np.float32),
        ("is_sampled", np.float32),  # the temperature, for rows that are already divided by it
        ("top_k", np.int32),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("prefill_len", np.int32),
        *((name, np.float32) for name in _PENALTIES),
        ("min_tokens", np.int32),  # with those of the prompt
        ("list_lengths", np.int32, 2),  # of its biases and its stop tokens
        ("is_penalised", np.int32),
        ("is_described", np.int32),
    ]
)


def bits_of(routes: np.ndarray) -> int:
    return int(np.bitwise_or.reduce(routes))


class Slots:
    """vLLM keeps these settings in pinned host memory, which every block of a launch would read
    across the bus. So they are copied to the device whenever it has admitted requests."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        count = sampler.sampling_states.max_num_reqs
        self.may_need_stock = hasattr(sampler, "watermarking") or bool(sampler.trace_replay_state)
        self._editors = [*sampler.logits_processors, sampler.thinking_budget_state]
        self._biases = sampler.logits_processors[0]
        self._edits = np.zeros((len(self._editors), count), bool)
        self._is_new = np.zeros(count, bool)
        self._records = np.zeros(count, _RECORD)
        self._table = torch.zeros(
            count, _RECORD.itemsize, dtype=torch.uint8, device=sampler.req_states.device
        )
        column = {name: self._column(*place[:2]) for name, place in (_RECORD.fields or {}).items()}
        self.temperature, self.prefill_len = column["temperature"], column["prefill_len"]
        self.list_lengths, self.is_described = column["list_lengths"], column["is_described"]
        self.penalties = Penalties(sampler.req_states, column["is_penalised"])
        # See `complete_description` in engines/vllm/args.h for the second limit.
        self.most_listed = min(MOST_LISTED, math.isqrt(sampler.req_states.vocab_size))

        def settings(temperature: str, *names: str, **tables: Any) -> Any:
            used: dict[str, Any] = {name: column[name] for name in ("seed", *names)} | tables
            return settings_of(Sampling(column[temperature], convention="vllm", **used))

        # The fewer of these a launch has, the leaner its kernel.
        self.unfiltered = settings("temperature")[1]
        self.for_drafts, self.filtered = settings("temperature", *_FILTERS)
        self.adjusted = settings(
            *("temperature", *_FILTERS, *_PENALTIES, "min_tokens"),
            history=self.penalties.history,
            bias_ids=self._biases.logit_bias_token_ids.gpu,
            bias_values=self._biases.logit_bias.gpu,
            stop_tokens=self._biases.stop_token_ids.gpu,
        )[1]
        self.processed = settings("is_sampled")[1]
        self.update()

    def settings_for(self, used: int) -> Any:
        """For a launch whose requests' routes have these bits between them."""
        if used & ADJUSTED:
            return self.adjusted
        return self.filtered if used & FILTERS else self.unfiltered

    def watch_processors(self) -> None:
        """A processor says only on admission whether it edits a request, so note its answer."""
        for editor, edits in zip(self._editors, self._edits, strict=True):

            def add_request(
                req_idx: int,
                sampling_params: Any,
                add: Any = editor.add_request,
                edits: Any = edits,
            ) -> bool:
                edits[req_idx] = answer = add(req_idx, sampling_params)
                self._is_new[req_idx] = True
                return answer

            editor.add_request = add_request

    def update(self) -> None:
        self._copy_settings()
        self.routes = routes = self._choose_routes()
        records = self._records
        records["is_penalised"], records["is_described"] = routes & PENALISED, routes & DESCRIBED
        async_tensor_h2d(records.view(np.uint8).reshape(self._table.shape), out=self._table)
        for slot in (self._is_new & (routes & PENALISED > 0)).nonzero()[0].tolist():
            self.penalties.start(slot)
        self._is_new[:] = False

    def _column(self, dtype: np.dtype, start: int) -> torch.Tensor:
        cells = self._table[:, start : start + dtype.itemsize]
        return cells.view(getattr(torch, dtype.base.name)).squeeze(1)

    def _copy_settings(self) -> None:
        sampler, states, records = self._sampler, self._sampler.sampling_states, self._records
        records["seed"], records["temperature"] = states.seeds.np, states.temperature.np
        records["is_sampled"] = states.temperature.np != 0
        records["top_k"] = np.where(states.top_k.np < states.vocab_size, states.top_k.np, 0)
        records["top_p"], records["min_p"] = states.top_p.np, states.min_p.np
        records["prefill_len"] = sampler.req_states.prefill_len.np
        for name in _PENALTIES:
            records[name] = getattr(sampler.penalties_state, name).np
        records["min_tokens"] = self._biases.min_lens.np
        records["list_lengths"][:, 0] = self._biases.num_logit_bias.np
        records["list_lengths"][:, 1] = self._biases.num_stop_token_ids.np

    def _choose_routes(self) -> np.ndarray:
        sampler, biases, records = self._sampler, self._biases, self._records
        is_sampled, top = records["is_sampled"] > 0, sampler.sampling_states.num_logprobs
        filters = (records["top_k"] > 0) | (records["top_p"] < 1) | (records["min_p"] > 0)
        biased, penalised, *others = self._edits
        # Where a grammar allows only stop tokens, vLLM lifts the minimum length.
        edited = (biases.num_allowed_token_ids.np > 0) | (biases.restore_when_all_masked.np > 0)
        edited |= np.any(others, 0)
        stock = self._needs_stock(is_sampled)

        chooses_ids = sampler.logprob_token_ids_state.num_token_ids.np > 0
        described = (top >= 0) & (top <= self.most_listed) & ~(chooses_ids | edited | stock)
        described &= sampler.logprobs_mode.endswith("logprobs")
        scored = ((top >= 0) | chooses_ids) & ~described
        processed = scored & sampler.needs_logits_processing
        processed &= sampler.logprobs_mode.startswith("processed")

        adjusted = (biased | penalised) * ADJUSTED | penalised * PENALISED
        routes = np.select([stock, processed, edited], [STOCK, PROCESSED, EDITED], adjusted)
        return routes | (filters & is_sampled) * FILTERS | described * DESCRIBED | scored * SCORED

    def _needs_stock(self, is_sampled: np.ndarray) -> np.ndarray:
        sampler = self._sampler
        # vLLM takes the whole batch when most of it needs that. A seeded text must not depend on
        # whether it does.
        needs = sampler.sampling_states.seeds_set & is_sampled & self.may_need_stock
        if hasattr(sampler, "watermarking"):
            needs |= sampler.watermarking.np & is_sampled
        if sampler.trace_replay_state is not None:
            needs |= sampler.trace_replay_state.trace_len.np > 0
        return needs
