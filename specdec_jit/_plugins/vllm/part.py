"""Some requests of a batch, copied out in the form that vLLM's own code takes."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import get_max_chunk_logits

from ..._launch import launch

# vLLM's kernels give each row a block, so with few rows, more of them take no more time.
_MOST_SHARE, _FEWEST_ROWS_SPARED = 0.25, 64


def upload(indices: np.ndarray, device: torch.device) -> torch.Tensor:
    """Return them as a read-only int64 tensor. Most steps have the same batch as the last."""
    return _upload(indices.astype(np.int64).tobytes(), device)


@functools.lru_cache(maxsize=16)
def _upload(data: bytes, device: torch.device) -> torch.Tensor:
    return async_tensor_h2d(np.frombuffer(data, np.int64).copy(), device)


class Batch:
    """One step's logits and `InputBatch`."""

    def __init__(
        self, logits: torch.Tensor, inputs: Any, prefill_len: torch.Tensor, columns: int
    ) -> None:
        self.logits, self.inputs, self.columns = logits, inputs, columns
        # In the order of `Batch` in engines/vllm/bind.cc.
        self.tensors = (
            inputs.idx_mapping, inputs.logits_indices, inputs.input_ids, prefill_len,
            inputs.positions, inputs.cu_num_logits, inputs.seq_lens,
        )  # fmt: skip

    def row_counts(self) -> np.ndarray:
        """The rows of each request. Under adaptive verification, these are upper bounds."""
        return np.diff(self.inputs.cu_num_logits_np)

    def is_worth_splitting(self, chosen: np.ndarray) -> bool:
        """Whether vLLM's code is sooner done with these requests alone, although they then have to
        be copied out and their results merged back, than with the whole batch."""
        counts = self.row_counts()
        share = counts[chosen].sum() / counts.sum()
        return share <= _MOST_SHARE and (1 - share) * len(self.logits) >= _FEWEST_ROWS_SPARED

    def parts(self, chosen: np.ndarray, dtype: torch.dtype) -> Iterator["Part"]:
        """Copy the chosen requests, in pieces no larger than vLLM allows its own copy to be."""
        requests = chosen.nonzero()[0]
        most = max(get_max_chunk_logits(self.logits.shape[1]) // self.columns, 1)
        for start in range(0, len(requests), most):
            yield Part(self, requests[start : start + most], dtype)


class Part:
    """The copy takes one launch. `dtype` is float32, or that of the logits."""

    def __init__(self, batch: Batch, requests: np.ndarray, dtype: torch.dtype) -> None:
        self._inputs, self._requests = batch.inputs, requests
        self._cu_rows = np.concatenate([[0], batch.row_counts()[requests].cumsum()])
        plan = upload(np.concatenate([self._cu_rows, requests]), batch.logits.device)
        self.cu_rows, self.requests = plan.split([len(requests) + 1, len(requests)])
        self.slots_np = batch.inputs.idx_mapping_np[requests]

        rows = int(self._cu_rows[-1])
        self.is_whole_batch = len(requests) == batch.inputs.num_reqs and rows == len(batch.logits)
        self.logits = plan.new_empty(rows, batch.logits.shape[1], dtype=dtype)
        self.slots = plan.new_empty(len(requests))
        # A source is the row's place in the batch. Rows that only pad name the one past its end.
        self.sources, self.row_slots, self._positions = (plan.new_empty(rows) for _ in range(3))
        self._depths, self._input_ids = (plan.new_empty(rows, dtype=torch.int32) for _ in range(2))
        written = (
            self.logits, self.slots, self.sources, self.row_slots, self._depths, self._input_ids,
            self._positions,
        )  # fmt: skip
        inputs = batch.logits, *batch.tensors, self.requests, self.cu_rows, batch.columns
        launch("vllm", "copy_requests", inputs, written, True)

    def edit(self, sampler: Any) -> None:
        """Run vLLM's logits processors: bias, penalties, bad words, custom ones and forcing."""
        context = LogitsContext(
            expanded_idx_mapping=self.row_slots,
            idx_mapping=self.slots,
            idx_mapping_np=self.slots_np,
            expanded_local_pos=self._depths,
            input_ids=self._input_ids,
            pos=self._positions,
            seq_lens_upper_bound_np=self._longest_lengths(),
        )
        for processor in sampler.logits_processors:
            self.logits = processor.apply(self.logits, context)
        sampler.thinking_budget_state.apply(self.logits, context)

    def scale_and_filter(self, states: Any) -> None:
        states.apply_temperature(self.logits, self.row_slots, self.slots_np)
        states.apply_min_p(self.logits, self.row_slots, self.slots_np)
        self.logits = states.apply_top_k_top_p(self.logits, self.row_slots, self.slots_np)

    def as_input_batch(self) -> Any:
        """Only the fields that vLLM's samplers read describe the part."""
        return dataclasses.replace(
            self._inputs,
            num_reqs=len(self._requests),
            idx_mapping=self.slots,
            idx_mapping_np=self.slots_np,
            expanded_idx_mapping=self.row_slots,
            expanded_local_pos=self._depths,
            seq_lens=self._inputs.seq_lens[self.requests],
            seq_lens_cpu_upper_bound=torch.from_numpy(self._longest_lengths()),
            input_ids=self._input_ids,
            positions=self._positions,
            logits_indices=torch.arange(len(self.logits), device=self.logits.device),
            cu_num_logits=self.cu_rows.int(),
            cu_num_logits_np=self._cu_rows,
        )

    def _longest_lengths(self) -> np.ndarray:
        return self._inputs.seq_lens_cpu_upper_bound.numpy()[self._requests]
