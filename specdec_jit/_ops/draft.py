"""Draws the next layer of a tree."""

import torch

from .._launch.checks import MAX_NODES, expect_rows, expect_vocabulary, scalar
from .._launch.export import Export
from .._launch.gate import expect_main
from .._types.sampling import Floats, Ints, settings_of
from .seeds import complete_seed
from .verify import FIXED, drafting_code

DRAW = Export("draft", "draw_children")
_REQUIRED = "required"


def draw_children(
    draft_logits: torch.Tensor,
    nodes: torch.Tensor,
    count: int,
    *,
    drafting: str | None = _REQUIRED,
    temperature: Floats | None = None,
    seed: Ints | None = None,
    offset: Ints | None = None,
    generator: torch.Generator | None = None,
    enable_pdl: bool | None = False,
) -> torch.Tensor:
    """Draw `count` children for each of M nodes, in the order that `verify_tree` expects them.

    Pass the same `seed` and `offset` as to the step's verification. The random numbers are the
    drafter's own, differ from node to node, and are new whenever `offset` is, which the block rule
    needs to stay exact from step to step. That holds for chains too, with a `count` of 1.

    Args:
        draft_logits: [B, M, V]. Each row is read once per child.
        nodes: [M] or [B, M]: the number of each row's node in its tree, distinct within a step.
        count: from 1 to 1023. A node may use just its first few children, unless they are "mixed".
        drafting: as in `verify_tree`. None gives the top tokens, best first, which are fixed drafts
            and are verified without a q.
        temperature: the verification's `draft_temperature`, which drawing needs. 0 gives the top
            tokens.

    Returns:
        int32 [B, M, count]. A child is -1 if no possible token is left for it, or if its row,
        temperature or node number is bad.
    """
    draft_logits, count = expect_main("draft_logits", draft_logits), scalar("count", count)
    if draft_logits.dim() != 3 or draft_logits.shape[1] > MAX_NODES:
        shape = list(draft_logits.shape)
        raise ValueError(
            f"draft_logits must have shape [B, M, V] with M at most {MAX_NODES}, got {shape}"
        )
    batch, rows, _ = draft_logits.shape
    expect_vocabulary("draft_logits", draft_logits)
    expect_rows("draft_logits", batch * rows)
    if type(count) not in (int, torch.SymInt) or not 1 <= count < MAX_NODES:
        raise ValueError(f"count must be an int from 1 to {MAX_NODES - 1}, got {count!r}")
    if isinstance(drafting, str) and drafting == _REQUIRED:
        raise ValueError(
            'drafting is required: "with_replacement", "without_replacement" or "mixed" for draws,'
            " or None for the top tokens, which are then verified without draft_logits"
        )
    code = FIXED if drafting is None else drafting_code(drafting)
    if drafting is not None and temperature is None:
        raise ValueError(
            "temperature is needed for drafting. Pass the one that the verification applies to"
            " draft_logits: its draft_temperature, or else its temperature."
        )
    fields = settings_of(None, seed=seed, offset=offset) | {"temperature": temperature}
    if drafting is not None:
        complete_seed(fields, generator, draft_logits)
    out = draft_logits.new_empty((batch * rows, count), dtype=torch.int32)
    fields |= {"draft_logits": draft_logits, "nodes": nodes, "count": count, "drafting": code}
    DRAW.launch(fields | {"out": out}, enable_pdl, writes_ours=True)
    return out.view(batch, rows, count)
