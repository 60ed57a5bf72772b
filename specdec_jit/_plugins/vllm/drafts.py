"""Draws vLLM's drafts with `propose`, and keeps short lists in place of its dense cache."""

import torch

from ..._launch.libraries import library
from ..._ops.drafter_heads import Heads
from ..._ops.propose import PROPOSE
from ..._types.probs import SparseProbs
from ..._types.tuner import tuner_fields
from ..core.drafts import CHAIN, Teacher, row_fields
from ..core.settings import keep_setting
from .port import DraftRequest, DraftRows, Speculator, State
from .slots import Slots


class Drafter:
    """Attributes:
    teacher: None if the user has set the draft temperature.
    """

    def __init__(self, speculator: Speculator, state: State, slots: Slots, heads: Heads) -> None:
        self._speculator, self._size, self._heads = speculator, state.vocabulary_size, heads
        self._penalties, steps = slots.penalties, speculator.steps
        # vLLM edits no draft after seeing its token, so the lists need not remember them.
        ids, probs, _ = SparseProbs.empty(state.slots, steps, keep_setting(), state.device)
        self._q = DraftRows(probs, ids=ids)
        lists = {"out_ids": ids, "out_probs": probs, "keep": keep_setting()}
        self._fields = slots.for_drafts | lists | CHAIN | {"offsets_precede_drafts": True}
        self.teacher = None
        if speculator.temperature_scale is None:
            self.teacher = Teacher(steps, state.slots, state.device)
            self._fields |= tuner_fields(self.teacher.tuner)
        library("propose", state.device).finish_loading()

    def install(self) -> None:
        self._speculator.install(self._q, self._penalties.count_the_step, self._draw)

    def _draw(self, request: DraftRequest) -> torch.Tensor:
        """This is captured in vLLM's graphs, so one kernel serves requests of all kinds."""
        logits = request.logits
        lists = self._heads.take_lists(logits) if logits.shape[1] <= self._size else None
        tokens = logits.new_empty(len(logits), dtype=torch.int64)
        fields = row_fields(lists or logits[:, : self._size]) | {
            "node": request.step,
            "slots": request.slots,
            "offset": request.positions,
            "draft_tokens": request.earlier_drafts,
            "out_drafts": tokens,
        }
        PROPOSE.launch(self._fields | fields, writes_ours=True)
        return tokens
