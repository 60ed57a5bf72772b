"""Counts and logs flagged requests, without waiting for the GPU in any step."""

import numpy as np
import torch

from ..core.faults import FaultLog
from .port import VLLM, Samplers


class Faults:
    """The kernel counts in pinned host memory, which the host reads at the start of later steps."""

    def __init__(self, samplers: Samplers) -> None:
        self._table, self.tensor = samplers.calls.host_table(samplers.state.slots, 2)
        self._request_ids = samplers.state.request_ids
        self._reported = np.zeros(len(self._table), np.int32)
        self._log = FaultLog(VLLM.log)

    def clear(self) -> None:
        """For start-up, as it waits for the kernels that may yet count."""
        torch.get_device_module(self.tensor.device).synchronize(self.tensor.device)
        self._table[:] = 0

    def count(self) -> int:
        return int(self._table[:, 0].sum())

    def report(self) -> None:
        counts, flags = self._table.T
        changed = counts != self._reported
        if not changed.any() or not self._log.takes_turn():
            return
        slots, self._reported = changed.nonzero()[0], counts.copy()
        status = int(np.bitwise_or.reduce(flags[slots]))
        flags[slots] = 0
        requests = [self._request_ids.get(slot, "finished") for slot in slots[:8]]
        whose = f", most recently in the slots of these requests: {', '.join(requests)}"
        self._log.warn(int(self._reported.sum()), status, whose)
