"""What vLLM's samplers get and return at each step."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NewType

import numpy as np
import torch
from torch import Tensor

InputBatch = NewType("InputBatch", object)
SamplerOutput = NewType("SamplerOutput", object)
Masks = NewType("Masks", object)  # for each emitted token, those that its row has allowed
Scores = Sequence[Tensor]  # for each row of logits: the listed ids, their values, and a rank


class Rows(NamedTuple):
    """Some requests and their rows of logits, as vLLM's own code takes them."""

    slots: Tensor
    slots_np: np.ndarray
    cu_rows: Tensor
    cu_rows_np: np.ndarray
    longest_lengths: np.ndarray
    row_slots: Tensor
    depths: Tensor
    input_ids: Tensor
    positions: Tensor

    def as_input_batch(self, like: InputBatch, lengths: Tensor) -> InputBatch:
        """Only the fields that vLLM's samplers read describe these rows."""
        fields = {
            "num_reqs": len(self.slots),
            "idx_mapping": self.slots,
            "idx_mapping_np": self.slots_np,
            "expanded_idx_mapping": self.row_slots,
            "expanded_local_pos": self.depths,
            "input_ids": self.input_ids,
            "positions": self.positions,
            "logits_indices": torch.arange(len(self.depths), device=self.depths.device),
            "seq_lens": lengths,
            "seq_lens_cpu_upper_bound": torch.from_numpy(self.longest_lengths),
            "cu_num_logits": self.cu_rows.int(),
            "cu_num_logits_np": self.cu_rows_np,
        }
        made = copy.copy(like)
        for name, value in fields.items():
            setattr(made, name, value)
        return made


class Batch:
    """One step's logits and `InputBatch`. A request has at most `columns` rows."""

    def __init__(self, logits: Tensor, inputs: Any, columns: int) -> None:
        self.logits, self.inputs, self.columns = logits, InputBatch(inputs), columns
        self.size: int = inputs.num_reqs
        self.slots: Tensor = inputs.idx_mapping
        self.slots_np: np.ndarray = inputs.idx_mapping_np
        self.row_slots: Tensor = inputs.expanded_idx_mapping
        self.cu_rows: Tensor = inputs.cu_num_logits
        # Under adaptive verification, the rows that the host counts are upper bounds.
        self.cu_rows_np: np.ndarray = inputs.cu_num_logits_np
        self.lengths: Tensor = inputs.seq_lens
        self.longest_lengths: Tensor = inputs.seq_lens_cpu_upper_bound
        self.fields: dict[str, Any] = {  # for the exports, as `VllmBatch` in abi/engines.h
            "logits": logits,
            "idx_mapping": self.slots,
            "logits_indices": inputs.logits_indices,
            "input_ids": inputs.input_ids,
            "positions": inputs.positions,
            "cu_num_logits": self.cu_rows,
            "seq_lens": self.lengths,
            "columns": columns,
        }


class Output(NamedTuple):
    tokens: Tensor
    scores: Scores | None
    counts: Tensor
    rejected: Tensor

    @classmethod
    def of(cls, output: Any) -> "Output":
        scores = output.logprobs_tensors and output.logprobs_tensors[:3]
        return cls(output.sampled_token_ids, scores, output.num_sampled, output.num_rejected)


Stock = Callable[[Tensor, InputBatch], SamplerOutput]  # vLLM's own sampler


class DraftRows(NamedTuple):
    """The q of a step's drafts, by slot unless there is a mapping. Fixed drafts have none."""

    values: Tensor | None = None
    row_of_slot: Tensor | None = None
    ids: Tensor | None = None  # only for lists
    slot_of_row: Tensor | None = None

    @classmethod
    def of(cls, cache: Any) -> "DraftRows":
        if cache is None:
            return _NO_ROWS
        if isinstance(cache, DraftLists):
            return cache.q
        owners = None if cache.row_mapping is None else cache.inverse_row_mapping
        return cls(cache.values, cache.row_mapping, None, owners)


_NO_ROWS = DraftRows()


@dataclasses.dataclass
class DraftLists:
    """Stands in for vLLM's dense cache, which it only hands on to the rejection sampler."""

    q: DraftRows
    prepare: Callable[[], None]
    row_mapping = None

    def assign(self, *_: Any, **__: Any) -> None:
        """vLLM calls this before it drafts, for a sharded cache to give out its rows."""
        self.prepare()
