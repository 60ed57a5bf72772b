"""Lets a verification judge the drafts that were drawn, whatever has been done to them since."""

import torch

from .._launch.checks import expect_drafts
from .._launch.export import Export, Fields
from .._types.probs import Probs, SparseProbs

_RESTORE = Export("drawn", "restore_drafts")
_OF_THE_CALL = "cu_rows", "slots", "is_tree", "draft_tokens", "tokens", "parents", "drafting"


def restored_drafts(logits: torch.Tensor, call: Fields, q: Probs, pdl: object = False) -> Fields:
    """Return the fields that replace the drafts of this verification. It takes one launch."""
    name = "tokens" if "tokens" in call else "draft_tokens"
    requests, nodes = expect_drafts(name, call[name], with_root=name == "tokens")
    marked = logits.new_empty(requests, nodes - (name != "tokens"), dtype=torch.int32)
    fields = {own: call[own] for own in _OF_THE_CALL if own in call}
    fields |= {"target_logits": logits, "marked": marked, "drawn": q.drawn}
    fields["draft_ids" if isinstance(q, SparseProbs) else "log_weights"] = q[0]
    _RESTORE.launch(fields, pdl)
    return {name: marked, "has_marks": True}
