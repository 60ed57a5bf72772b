"""Counts and logs flagged requests, without ever waiting for the GPU."""

from typing import Any

import numpy as np
import torch
from vllm.v1.worker.gpu import buffer_utils

from ..engine import Unsupported
from ..faults import FaultLog
from . import VLLM


class Faults:
    """The kernel counts in pinned host memory, which the host reads at the start of later steps."""

    def __init__(self, requests: Any) -> None:
        try:
            buffer = buffer_utils.UvaBuffer((requests.max_num_reqs, 2), torch.int32)
        except RuntimeError:
            raise Unsupported("it needs pinned host memory that the GPU can address") from None
        self.tensor = buffer.uva()
        self._buffer, self._requests = buffer, requests
        self._reported = np.zeros(requests.max_num_reqs, np.int32)
        self._log = FaultLog(VLLM.log)

    def clear(self) -> None:
        self._buffer.np[:] = 0

    def report(self) -> None:
        counts, flags = self._buffer.np.T
        changed = counts != self._reported
        if not changed.any() or not self._log.takes_turn():
            return
        slots, self._reported = changed.nonzero()[0], counts.copy()
        status = int(np.bitwise_or.reduce(flags[slots]))
        flags[slots] = 0
        requests = [self._requests.index_to_req_id.get(slot, "finished") for slot in slots[:8]]
        whose = f", most recently in the slots of these requests: {', '.join(requests)}"
        self._log.warn(int(self._reported.sum()), status, whose)
