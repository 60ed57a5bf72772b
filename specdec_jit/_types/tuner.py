"""The scale of the draft temperature, as the verifications have taught it."""

from typing import Any

import torch

from .._launch import abi
from .._launch.checks import MAX_NODES, expect_int
from .probs import Device

_TUNING_WORDS, _LIST_WORDS, _ROW_WORDS = (
    abi.constant(f"k{name}Bytes") // 4 for name in ("NodeTuning", "NotedList", "DescribedRow")
)


class DraftTuner:
    """Learns, for each position of a chain, the draft temperature that makes the most drafts stand.

    Pass it as `tuner=` to both `propose` and `verify_chain`. It learns on the device, without a
    wait and also in a CUDA graph. The text stays exact. Use it from one stream at a time.

    Args:
        nodes: the most drafts in a chain.
        slots: it learns from the requests in that many first slots, or first rows if the calls have
            no `slots`. The others only use what it has learnt.
    """

    def __init__(self, nodes: int, device: Device = None, *, slots: int = 1024) -> None:
        if not 1 <= (nodes := expect_int("nodes", nodes)) < MAX_NODES:
            raise ValueError(f"nodes must be from 1 to {MAX_NODES - 1}, got {nodes}")
        if (slots := expect_int("slots", slots)) < 1:
            raise ValueError(f"slots must be at least 1, got {slots}")
        self._tunings = torch.empty(nodes, _TUNING_WORDS, dtype=torch.float32, device=device)
        self._lists = self._tunings.new_empty(slots, nodes, _LIST_WORDS)
        self.reset()

    @property
    def scales(self) -> torch.Tensor:
        """float32 [nodes]: the draft temperature over the request's own. 0 is the argmax."""
        return self._tunings[:, 0].clone()

    def reset(self) -> None:
        """Forget all that it has learnt, so that every scale is 1. Captured graphs stay valid."""
        with torch.inference_mode(self._tunings.is_inference()):
            self._lists.zero_()
            self._tunings.zero_()[:, 0] = 1


def tuner_fields(tuner: DraftTuner) -> dict[str, Any]:
    if not isinstance(tuner, DraftTuner):
        raise TypeError(f"tuner must be a specdec_jit.DraftTuner, got {type(tuner).__name__}")
    return {"tunings": tuner._tunings, "noted_lists": tuner._lists}


def lesson_fields(tuner: DraftTuner, rows: int) -> dict[str, Any]:
    """Those of a verification of at most that many rows of the target."""
    return tuner_fields(tuner) | {"described": tuner._tunings.new_empty(rows, _ROW_WORDS)}
