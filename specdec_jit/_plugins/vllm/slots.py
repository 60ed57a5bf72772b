"""What the plugin keeps for each of vLLM's request slots: its settings, and the route it takes."""

from typing import Any

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d

from ..._sampling import Sampling, settings_of

# A request's route is a set of these bits. With none of the first three, it is verified in place.
EDITED = 1  # vLLM's logits processors edit a float32 copy of its rows first
PROCESSED = 2  # its log-probabilities describe such a copy, which vLLM also scales and filters
STOCK = 4  # vLLM's own sampler draws its tokens
FILTERS = 8
LOGPROBS = 16
COPIED = EDITED | PROCESSED | STOCK

_RECORD = np.dtype(
    [
        ("seed", np.int64),
        ("temperature", np.float32),
        ("is_sampled", np.float32),  # the temperature, for rows that are already divided by it
        ("top_k", np.int32),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("prefill_len", np.int32),
    ]
)


class Slots:
    """vLLM keeps these settings in pinned host memory, which every block of a launch would read
    across the bus. So they are copied to the device whenever it has admitted requests."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        count = sampler.sampling_states.max_num_reqs
        self.may_need_stock = hasattr(sampler, "watermarking") or bool(sampler.trace_replay_state)
        self._editors = [*sampler.logits_processors, sampler.thinking_budget_state]
        self._edits = np.zeros((len(self._editors), count), bool)
        self._records = np.zeros(count, _RECORD)
        self._table = torch.zeros(
            count, _RECORD.itemsize, dtype=torch.uint8, device=sampler.req_states.device
        )
        column = {
            name: self._table[:, start : start + dtype.itemsize].view(getattr(torch, dtype.name))[
                :, 0
            ]
            for name, (dtype, start, *_) in (_RECORD.fields or {}).items()
        }
        self.temperature, self.prefill_len = column["temperature"], column["prefill_len"]

        def settings(temperature: str, *filters: str) -> Any:
            used: dict[str, Any] = {name: column[name] for name in ("seed", *filters)}
            return settings_of(Sampling(column[temperature], convention="vllm", **used))[1]

        # Without filters, a launch takes a leaner kernel.
        self.unfiltered = settings("temperature")
        self.filtered = settings("temperature", "top_k", "top_p", "min_p")
        self.processed = settings("is_sampled")
        self.update()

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
                return answer

            editor.add_request = add_request

    def update(self) -> None:
        sampler, states, records = self._sampler, self._sampler.sampling_states, self._records
        records["seed"], records["temperature"] = states.seeds.np, states.temperature.np
        records["is_sampled"] = is_sampled = states.temperature.np != 0
        records["top_k"] = np.where(states.top_k.np < states.vocab_size, states.top_k.np, 0)
        records["top_p"], records["min_p"] = states.top_p.np, states.min_p.np
        records["prefill_len"] = sampler.req_states.prefill_len.np
        async_tensor_h2d(records.view(np.uint8).reshape(self._table.shape), out=self._table)

        filters = (records["top_k"] > 0) | (states.top_p.np < 1) | (states.min_p.np > 0)
        logprobs = (states.num_logprobs >= 0) | (
            sampler.logprob_token_ids_state.num_token_ids.np > 0
        )
        processed = logprobs & sampler.needs_logits_processing
        processed &= sampler.logprobs_mode.startswith("processed")
        routes = np.where(processed, PROCESSED, self._edits.any(0) * EDITED)
        routes = np.where(self._needs_stock(is_sampled), STOCK, routes)
        self.routes = routes | (filters & is_sampled) * FILTERS | logprobs * LOGPROBS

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
