"""What both plugins need to sample an engine's drafts."""

import torch

from ..._launch.export import Fields
from ..._ops.verify import drafting_code
from ..._types.logits import SparseLogits
from ..._types.tuner import DraftTuner, lesson_fields

# The fields of `propose` for one draft a row. Engines embed the drafts of their padding rows too,
# so those get id 0.
CHAIN = {
    "children": 1,
    "drafting": drafting_code("with_replacement"),
    "is_store": True,
    "offsets_go_by_row": True,
    "no_token": 0,
}

_FIRST_LESSONS, _STEPS_BETWEEN_LESSONS = 64, 4


def drafting_work(draws: bool, tunes: bool) -> str:
    """What a plugin's log line says that it does with drafts."""
    return f"{'draws, tunes and ' if tunes else 'draws and ' if draws else ''}verifies drafts"


def row_fields(rows: torch.Tensor | SparseLogits) -> Fields:
    if isinstance(rows, SparseLogits):
        return {"draft_logits": rows.logits, "draft_ids": rows.ids}
    return {"draft_logits": rows}


class Teacher:
    """A lesson takes two launches, so after the first ones only some steps give one.

    That goes by steps and not by time, so that the tuners of all ranks stay equal.
    """

    def __init__(self, nodes: int, slots: int, device: torch.device) -> None:
        self.tuner, self._steps = DraftTuner(nodes, device, slots=slots), 0

    def forget(self) -> None:
        self.tuner.reset()
        self._steps = 0

    def lesson(self, rows: int) -> Fields:
        """Return the further fields of a verification of that many rows, some of which sample."""
        self._steps += 1
        is_due = self._steps <= _FIRST_LESSONS or self._steps % _STEPS_BETWEEN_LESSONS == 0
        return lesson_fields(self.tuner, rows) if is_due else {}
