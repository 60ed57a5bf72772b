"""Draws drafts, and keeps the distribution that they were drawn from."""

from typing import Any

import torch

from .._launch.checks import MAX_NODES, expect_int, expect_rows
from .._launch.export import Export, Fields
from .._launch.gate import expect_main
from .._types.logits import SparseLogits
from .._types.probs import LONGEST_LIST, USUAL_KEEP, DenseProbs, Probs, SparseProbs, expect_keep
from .._types.sampling import Ints, Sampling, as_int64, settings_of
from .._types.tuner import DraftTuner, tuner_fields
from .._types.vocabulary import DraftVocabulary, vocabulary_fields
from .seeds import complete_seed, is_greedy
from .verify import drafting_code
from .whole_rows import draw_from_rows

PROPOSE = Export("propose", "propose")


def propose(
    draft_logits: torch.Tensor | SparseLogits,
    node: Ints | None = None,
    *,
    sampling: Sampling,
    keep: int | None = None,
    token_bitmask: torch.Tensor | None = None,
    slots: torch.Tensor | None = None,
    out: Probs | None = None,
    children: int | None = None,
    drafting: str | None = None,
    draft_vocabulary: DraftVocabulary | None = None,
    draft_tokens: torch.Tensor | None = None,
    parents: torch.Tensor | None = None,
    tuner: DraftTuner | None = None,
    generator: torch.Generator | None = None,
    enable_pdl: bool | None = False,
) -> tuple[torch.Tensor, Any]:
    """Draw a draft from each row of raw logits, and return it with its q.

    q is the `keep` likeliest tokens under the request's own settings, renormalised, with the lowest
    ids on ties, and takes one launch. A greedy request gets its argmax. The random numbers are
    those of `draw_children`.

    Args:
        draft_logits: [B, V] for one node of each request, or [B, M, V] for M nodes. A
            `SparseLogits` stands for rows in which every token that it does not list is impossible.
        node: the node whose child is drawn. In a chain, draft j is the child of node j. An int or
            a tensor with no dimensions is the first of M consecutive nodes. A tensor [B], or
            [M] or [B, M], numbers each row. A node must not come twice in a step. It may be left
            out where the call has no seed and no `out`, or fills all of an `out` of several nodes.
        sampling: the one that the step's verification gets, with the same `seed` and `offset`.
        keep: from 1 to 256; by default the length of the lists in `out`, or else 64. With 0, q is
            a `DenseProbs`: the whole row under the temperature and the bitmask alone.
        token_bitmask: as in `verify_chain`, with a row for each of these.
        slots: as in `verify_chain`. It also indexes `out`, which it therefore needs.
        out: a store, as from `SparseProbs.empty` or `DenseProbs.empty`. Each row's q
            is written at its slot and node, so the store can go to the verification as it is.
        children: for a tree, how many to draw for each node, up to 256, or 1023 from whole rows.
        drafting: how several are drawn, as in `verify_tree`, which must be told the same.
        draft_vocabulary: for rows that number their tokens differently. The drafts, q, the bitmask
            and the settings all have the target's ids.
        draft_tokens, parents: the step's drafts so far, for penalties to count: [B, K] for a chain,
            or a tree's `tokens` and `parents`. Without them drafts are still exact.
        tuner: scales the temperature of a chain's drafts. Top-p is then a share of the `keep`
            likeliest tokens. Give the verification the same one.

    Returns:
        The drafts, int32 [B] or [B, M], with one more dimension for `children`. A draft is -1 if no
        token is left for it, or if its row, settings, slot or node is bad. Then their q, which is
        `out`, or else has the leading dimensions of `draft_logits`.
    """
    keep, listed = _keep_for(keep, out), None
    if isinstance(draft_logits, SparseLogits):
        if keep == 0:
            raise ValueError("a SparseLogits has no whole rows, so keep must be at least 1")
        listed, draft_logits = (
            expect_main("draft_logits.ids", draft_logits.ids),
            draft_logits.logits,
        )
    logits = expect_main("draft_logits", draft_logits)
    rows = logits.shape[:-1]
    if len(rows) not in (1, 2) or (len(rows) == 2 and rows[1] > MAX_NODES):
        raise ValueError(
            f"draft_logits must have shape [B, V], or [B, M, V] with M at most {MAX_NODES},"
            f" got {list(logits.shape)}"
        )
    expect_rows("draft_logits", rows[0] * rows[1] if len(rows) == 2 else rows[0])
    count = 1 if children is None else expect_int("children", children)
    most = LONGEST_LIST if keep else MAX_NODES - 1
    if not 1 <= count <= most:
        raise ValueError(f"children must be from 1 to {most}, got {count}")
    code = drafting_code("with_replacement" if drafting is None and count == 1 else drafting)
    if sampling is None:
        raise TypeError("sampling must be a specdec_jit.Sampling, got None")
    fields = settings_of(sampling)
    if slots is not None and out is None:
        raise ValueError(
            "out is needed for slots, since the verification reads q by slot. Make a store with"
            " SparseProbs.empty or DenseProbs.empty."
        )
    if "draft_invariant" in fields and fields.get("seed") is None:
        raise ValueError(
            "seed is needed for draft_invariant, as the drafts share its random numbers"
        )
    if tuner is not None:
        if keep == 0 or count > 1:
            raise ValueError(
                "tuner is for chains that are drawn from lists: keep above 0, one child"
            )
        fields |= tuner_fields(tuner)
    if node is None:
        node = _only_node(fields, rows, out)
    complete_seed(fields, generator, logits)
    if draft_vocabulary is not None:
        fields |= vocabulary_fields(draft_vocabulary)
    if listed is not None:
        fields["draft_ids"] = listed
    tokens = logits.new_empty(rows if children is None else (*rows, count), dtype=torch.int32)
    fields |= {
        "draft_logits": logits,
        "node": as_int64("node", node),
        "slots": slots,
        "token_bitmask": token_bitmask,
        "children": count,
        "drafting": code,
        "out_drafts": tokens,
    }
    if keep == 0:
        assert not isinstance(out, SparseProbs)
        return tokens, draw_from_rows(fields, out, enable_pdl)

    assert not isinstance(out, DenseProbs)
    q = out
    if q is None:
        ids = tokens.new_empty(*rows, keep)
        probs = torch.empty_like(ids, dtype=torch.float32)
        q = SparseProbs(ids, probs, tokens.new_empty(*rows, 1 + count))
    fields |= {
        "draft_tokens": draft_tokens,
        "parents": parents,
        "keep": keep,
        "is_store": out is not None,
        "no_token": -1,
        "out_ids": q.ids,
        "out_probs": q.probs,
        "out_drawn": q.drawn,
    }
    PROPOSE.launch(fields, enable_pdl, writes_ours=out is None)
    return tokens, q


def _keep_for(keep: int | None, out: object) -> int:
    if out is None:
        return USUAL_KEEP if keep is None else expect_keep(keep)
    if not isinstance(out, (SparseProbs, DenseProbs)):
        raise TypeError(f"out must be a SparseProbs or a DenseProbs, got {type(out).__name__}")
    if keep is None and isinstance(out, SparseProbs):
        lengths = expect_main("out.ids", out.ids).shape[-1:]
        return max(min(sum(lengths), LONGEST_LIST), 1)  # The launch names a wrong shape.
    keep = 0 if keep is None else expect_keep(keep)
    if isinstance(out, DenseProbs) != (keep == 0):
        raise ValueError(
            f"out must be a DenseProbs for keep=0, and else a SparseProbs. keep is {keep}."
        )
    return keep


def _only_node(settings: Fields, rows: torch.Size, out: Probs | None) -> int:
    """Return 0 if no other call of the step can have this one's random numbers or its place."""
    is_clear = settings.get("seed") is None or is_greedy(settings)
    if out is not None:
        nodes, count = expect_main("out", out[0]).shape[1:-1] or (1,), rows[1:] or (1,)
        # Room for one node may be a single column of the step's store.
        is_clear = nodes == count and (is_clear or count != (1,))
    if "tunings" in settings:
        is_clear = is_clear and settings["tunings"].shape[0] == (rows[1:] or (1,))[0]
    if not is_clear:
        raise ValueError(
            "node is needed with a seed, out or tuner. Pass j for a chain's draft j, or 0 for all"
            " its drafts at once: calls with the same node would draw with the same random numbers."
        )
    return 0
