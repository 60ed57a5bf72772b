"""Draws vLLM's probabilistic drafts with `propose`, and keeps short lists for its dense cache."""

import torch

from ..._launch.export import Fields
from ..._launch.libraries import library
from ..._ops.propose import PROPOSE
from ..._ops.verify import drafting_code
from ..._types.probs import SparseProbs
from ..core.settings import keep_setting
from .port import DraftRows, Speculator

# vLLM embeds the drafts of its padding rows too, so those get id 0.
_OPTIONS = {
    "children": 1,
    "drafting": drafting_code("with_replacement"),
    "is_store": True,
    "offsets_go_by_row": True,
    "no_token": 0,
}


class Drafter:
    def __init__(self, speculator: Speculator, settings: Fields, vocabulary_size: int) -> None:
        """`settings` has the draft temperature, the filters and the seed of each slot."""
        self._speculator, self._size = speculator, vocabulary_size
        slots, device = len(settings["temperature"]), settings["temperature"].device
        # vLLM edits no draft after seeing its token, so the lists need not remember them.
        self._q = SparseProbs.empty(slots, speculator.steps, keep_setting(), device)._replace(
            drawn=None
        )
        lists = {"out_ids": self._q.ids, "out_probs": self._q.probs, "keep": keep_setting()}
        self._fields = settings | lists | _OPTIONS
        library("propose", device).finish_loading()

    def install(self) -> None:
        self._speculator.install(DraftRows(self._q.probs, ids=self._q.ids), self._draw)

    def _draw(
        self, logits: torch.Tensor, positions: torch.Tensor, slots: torch.Tensor, step: torch.Tensor
    ) -> torch.Tensor:
        """This is captured in vLLM's graphs, so one kernel serves requests of all kinds."""
        rows = logits if logits.shape[1] <= self._size else logits[:, : self._size]
        tokens = logits.new_empty(len(logits), dtype=torch.int64)
        fields = {"draft_logits": rows, "node": step, "slots": slots, "offset": positions}
        PROPOSE.launch(self._fields | fields | {"out_drafts": tokens}, writes_ours=True)
        return tokens
