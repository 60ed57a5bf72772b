"""Some requests of a batch, copied out in the form that vLLM's own code takes."""

from collections.abc import Iterator

import numpy as np
import torch

from ..._launch.export import Export
from .port import Batch, Rows
from .slots import Slots

_COPY = Export("vllm", "vllm_copy")

# vLLM's kernels give each row a block, so with few rows, more of them take no more time.
_MOST_SHARE, _FEWEST_ROWS_SPARED = 0.25, 64


def is_worth_splitting(batch: Batch, chosen: np.ndarray) -> bool:
    """Whether vLLM's code is sooner done with these requests alone, although they then have to be
    copied out and their results merged back, than with the whole batch."""
    counts = np.diff(batch.cu_rows_np)
    share = counts[chosen].sum() / counts.sum()
    return share <= _MOST_SHARE and (1 - share) * len(batch.logits) >= _FEWEST_ROWS_SPARED


def parts_of(
    batch: Batch, slots: Slots, chosen: np.ndarray, dtype: torch.dtype, most_rows: int
) -> Iterator["Part"]:
    requests, most = chosen.nonzero()[0], max(most_rows // batch.columns, 1)
    for start in range(0, len(requests), most):
        yield Part(batch, slots, requests[start : start + most], dtype)


class Part:
    """The copy takes one launch. `dtype` is float32, or that of the logits.

    Attributes:
        sources: each row's place in the batch. Rows that only pad name the one past its end.
    """

    def __init__(
        self, batch: Batch, slots: Slots, requests: np.ndarray, dtype: torch.dtype
    ) -> None:
        cu_rows_np = np.concatenate([[0], np.diff(batch.cu_rows_np)[requests].cumsum()])
        plan = slots.on_device(np.concatenate([cu_rows_np, requests]))
        cu_rows, self.requests = plan.split([len(requests) + 1, len(requests)])
        count = int(cu_rows_np[-1])
        self.is_whole_batch = len(requests) == batch.size and count == len(batch.logits)
        self.logits = plan.new_empty(count, batch.logits.shape[1], dtype=dtype)
        self.sources = plan.new_empty(count)
        self.rows = rows = Rows(
            slots=plan.new_empty(len(requests)),
            slots_np=batch.slots_np[requests],
            cu_rows=cu_rows,
            cu_rows_np=cu_rows_np,
            longest_lengths=batch.longest_lengths.numpy()[requests],
            row_slots=plan.new_empty(count),
            depths=plan.new_empty(count, dtype=torch.int32),
            input_ids=plan.new_empty(count, dtype=torch.int32),
            positions=plan.new_empty(count),
        )
        fields = {
            "prefill_len": slots.prefill_len,
            "requests": self.requests,
            "copy_rows": cu_rows,
            "copy": self.logits,
            "out_slots": rows.slots,
            "out_sources": self.sources,
            "out_row_slots": rows.row_slots,
            "out_depths": rows.depths,
            "out_input_ids": rows.input_ids,
            "out_positions": rows.positions,
        }
        _COPY.launch(batch.fields | fields, writes_ours=True)
