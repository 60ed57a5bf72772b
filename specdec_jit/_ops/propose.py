"""Draws drafts, and keeps the distribution that they were drawn from."""

import torch

from .._launch.checks import MAX_NODES, expect_int, expect_rows
from .._launch.export import Export
from .._launch.gate import expect_main
from .._types.sampling import Ints, Sampling, as_int64, settings_of
from .._types.sparse import LONGEST_LIST, USUAL_KEEP, SparseProbs, expect_keep
from .._types.vocabulary import DraftVocabulary, vocabulary_fields
from .seeds import complete_seed
from .verify import drafting_code

PROPOSE = Export("propose", "propose")


def propose(
    draft_logits: torch.Tensor,
    node: Ints = 0,
    *,
    sampling: Sampling,
    keep: int = USUAL_KEEP,
    token_bitmask: torch.Tensor | None = None,
    slots: torch.Tensor | None = None,
    out: SparseProbs | None = None,
    children: int | None = None,
    drafting: str | None = None,
    draft_vocabulary: DraftVocabulary | None = None,
    draft_tokens: torch.Tensor | None = None,
    parents: torch.Tensor | None = None,
    generator: torch.Generator | None = None,
    enable_pdl: bool | None = False,
) -> tuple[torch.Tensor, SparseProbs]:
    """Draw a draft from each row of raw logits, in one launch, and return it with its q.

    q is the `keep` likeliest tokens under the request's own settings, renormalised, with the lowest
    ids on ties. A greedy request gets its argmax. The random numbers are those of `draw_children`.

    Args:
        draft_logits: [B, V] for one node of each request, or [B, M, V] for M nodes.
        node: the node whose child is drawn. In a chain, draft j is the child of node j. An int or
            a tensor with no dimensions is the first of M consecutive nodes. A tensor [B], or
            [M] or [B, M], numbers each row. A node must not come twice in a step.
        sampling: the one that the step's verification gets, with the same `seed` and `offset`.
        keep: from 1 to 256.
        token_bitmask: as in `verify_chain`, with a row for each of these.
        slots: as in `verify_chain`. It also indexes `out`.
        out: a store of [slots, nodes, keep or more], as from `SparseProbs.empty`. Each row's list
            is written at its slot and node, so the store can go to the verification as it is.
        children: for a tree, how many to draw for each node, up to 256.
        drafting: how several are drawn, as in `verify_tree`, which must be told the same.
        draft_vocabulary: for rows that number their tokens differently. The drafts, q, the bitmask
            and the settings all have the target's ids.
        draft_tokens, parents: the step's drafts so far, for penalties to count: [B, K] for a chain,
            or a tree's `tokens` and `parents`. Without them drafts are still exact.

    Returns:
        The drafts, int32 [B] or [B, M], with one more dimension for `children`. A draft is -1 if no
        token is left for it, or if its row, settings, slot or node is bad. Then their q, which is
        `out`, or else [B, keep] or [B, M, keep] in the order of the batch.
    """
    logits, keep = expect_main("draft_logits", draft_logits), expect_keep(keep)
    rows = logits.shape[:-1]
    if len(rows) not in (1, 2) or (len(rows) == 2 and rows[1] > MAX_NODES):
        raise ValueError(
            f"draft_logits must have shape [B, V], or [B, M, V] with M at most {MAX_NODES},"
            f" got {list(logits.shape)}"
        )
    expect_rows("draft_logits", rows[0] * rows[1] if len(rows) == 2 else rows[0])
    count = 1 if children is None else expect_int("children", children)
    if not 1 <= count <= LONGEST_LIST:
        raise ValueError(f"children must be from 1 to {LONGEST_LIST}, got {count}")
    code = drafting_code("with_replacement" if drafting is None and count == 1 else drafting)
    if sampling is None:
        raise TypeError("sampling must be a specdec_jit.Sampling, got None")
    fields = settings_of(sampling)
    if not (out is None or isinstance(out, SparseProbs)):
        raise TypeError(f"out must be a SparseProbs, got {type(out).__name__}")

    tokens = logits.new_empty(rows if children is None else (*rows, count), dtype=torch.int32)
    q = out
    if q is None:
        ids = tokens.new_empty(*rows, keep)
        q = SparseProbs(ids, torch.empty_like(ids, dtype=torch.float32))
    complete_seed(fields, generator, logits)
    if draft_vocabulary is not None:
        fields |= vocabulary_fields(draft_vocabulary)
    fields |= {
        "draft_logits": logits,
        "node": as_int64("node", node),
        "draft_tokens": draft_tokens,
        "parents": parents,
        "slots": slots,
        "token_bitmask": token_bitmask,
        "keep": keep,
        "children": count,
        "drafting": code,
        "is_store": out is not None,
        "no_token": -1,
        "out_drafts": tokens,
        "out_ids": q.ids,
        "out_probs": q.probs,
    }
    PROPOSE.launch(fields, enable_pdl, writes_ours=out is None)
    return tokens, q
