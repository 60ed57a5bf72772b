"""A draft model's own, smaller vocabulary."""

import torch

from .._launch.checks import MAX_VOCABULARY, expect_vocabulary
from .._launch.gate import expect_ids, expect_main


class DraftVocabulary:
    """Says which target token each column of the draft rows stands for.

    Make it once, when the model loads: it checks the ids, which waits for the device, and inverts
    them. Draft rows are then read at their own width. Draft tokens are always the target's ids.

    Args:
        draft_to_target: [draft vocabulary size] distinct target ids, on the logits' device.
            EAGLE-3 stores differences instead, so pass `d2t + torch.arange(len(d2t))`.
    """

    def __init__(self, draft_to_target: torch.Tensor) -> None:
        draft_to_target = expect_ids("draft_to_target", draft_to_target)
        expect_main("draft_to_target", draft_to_target)
        if draft_to_target.dim() != 1:
            shape = list(draft_to_target.shape)
            raise ValueError(f"draft_to_target must have shape [V], got {shape}")
        size = expect_vocabulary("draft_to_target", draft_to_target)
        lowest, highest = map(int, draft_to_target.aminmax())
        if lowest < 0 or highest >= MAX_VOCABULARY:
            raise ValueError(f"draft_to_target must hold token ids, got {lowest} to {highest}")
        if len(draft_to_target.unique()) != size:
            raise ValueError("draft_to_target maps two draft tokens to one target token")
        self._places = draft_to_target.new_full((highest + 1,), -1, dtype=torch.int32)
        self._places[draft_to_target] = torch.arange(size).to(self._places)
        self._ids = draft_to_target.to(torch.int32, copy=True)


def vocabulary_fields(vocabulary: DraftVocabulary) -> dict[str, torch.Tensor]:
    if not isinstance(vocabulary, DraftVocabulary):
        name = type(vocabulary).__name__
        raise TypeError(f"draft_vocabulary must be a specdec_jit.DraftVocabulary, got {name}")
    return {"draft_columns": vocabulary._places, "target_ids": vocabulary._ids}
