"""Verifications that together reach every kernel."""

import torch

from edits import random_edits
from helpers import (
    DRAFTINGS,
    INF,
    NAN,
    as_lists,
    bound,
    chains,
    mixed_filters,
    pack,
    random_parents,
    trees,
)
from specdec_jit import verify_chain, verify_tree

# How drafts were made and whether their q is sparse, the rule, and whether every option is used, or
# only the filters, or only vLLM's on rows full of ties, or the filters and all edits.
KINDS = [
    ("chain", None, "token", False),
    ("chain", "sampled", "token", False),
    ("chain", "sampled", "block", False),
    ("chain", None, "typical", False),
    ("chain", None, "token", True),
    ("chain", "sampled", "token", True),
    ("chain", "sampled", "block", True),
    ("chain", None, "token", "filters"),
    ("chain", "sampled", "token", "filters"),
    ("chain", None, "token", "ties"),
    ("chain", "sampled", "token", "ties"),
    ("chain", "sampled", "block", "ties"),
    ("chain", None, "token", "edits"),
    ("chain", None, "typical", "edits"),
    ("chain", "sampled", "token", "edits"),
    ("chain", "sampled", "block", "edits"),
    ("tree", "without_replacement", "block", "edits"),
    ("tree", "mixed", "token", "ties"),
    ("tree", None, "token", "filters"),
    ("tree", None, "token", False),
    ("tree", None, "typical", True),
    *(("tree", drafting, "block", False) for drafting in DRAFTINGS),
    *(("tree", drafting, "token", True) for drafting in DRAFTINGS[1:]),
    ("chain", "sparse sampled", "token", False),
    ("chain", "sparse sampled", "token", True),
    ("chain", "sparse sampled", "block", "ties"),
    ("chain", "sparse sampled", "token", "edits"),
    ("chain", "sparse sampled", "block", "edits"),
    ("tree", "sparse without_replacement", "token", "filters"),
    ("tree", "sparse mixed", "block", "edits"),
]


def mixed_batch(batch, size, dtype, kind):
    shape, drafting, rule, options = kind
    keep = 70 if "sparse" in str(drafting) else None
    drafting = drafting and drafting.removeprefix("sparse ")
    if shape == "chain":
        arguments = chains(batch, 4, size, dtype, bool(drafting), keep)
        arguments["draft_tokens"][1::4, 2] = -1
    else:
        arguments = trees(batch, random_parents(7), size, dtype, drafting, keep)
    if keep:
        arguments = as_lists(arguments, keep + 5)
    arguments |= {"rule": rule, "temperature": (torch.arange(batch) % 3) * 0.55}
    if options:
        arguments |= mixed_filters(batch)
    if options == "ties":
        arguments |= {
            "convention": "vllm",
            "target_logits": (arguments["target_logits"] / 2).round(),
        }
    if options == "edits":
        arguments |= random_edits(arguments["target_logits"])
    if options is True:
        mask = pack(torch.rand(batch, 1, size) < 0.9).expand(
            -1, arguments["target_logits"].shape[1], -1
        )
        arguments |= {
            "token_bitmask": mask,
            "max_tokens": torch.arange(batch) % 7,
        }
    return arguments


def verify(arguments):
    op = verify_tree if "parents" in arguments else verify_chain
    return op(**bound(arguments), enable_pdl=True)


def greedy_batch(drafts, size, dtype):
    """The arguments of a chain for 14 requests, whose rows or ends are awkward for an argmax."""
    logits = torch.randn(14, drafts + 1, size).round().to(dtype)  # with ties all over a row
    allowed = torch.ones_like(logits, dtype=torch.bool)
    logits[1] = torch.where(logits[1] > 1, -0.0, -1.0).where(logits[1] < 3, 0.0)
    logits[2, :, : size * 7 // 8] = -INF
    allowed[3] = torch.rand(drafts + 1, size) < 3 / size
    allowed[3, :, -1] = True
    logits[4, :, -1], logits[5, -1, size // 2], logits[6, 1] = 9, INF, -INF
    tokens = logits.masked_fill(~allowed, -INF).argmax(-1)[:, :-1]
    logits[7, 0, -1] = logits[8, -1, 0] = NAN
    tokens[9, -1], tokens[10, drafts // 2] = -1, (tokens[10, drafts // 2] + 1) % size
    stops, budgets = torch.full((14, 1), -1), torch.full((14,), 99)
    stops[11], budgets[12] = tokens[11, drafts // 2], drafts
    return {
        "target_logits": logits,
        "draft_tokens": tokens,
        "token_bitmask": pack(allowed),
        "stop_tokens": stops,
        "max_tokens": budgets,
        "temperature": (torch.arange(14) == 13).float(),
        "seed": 1,
        "offset": 0,
    }
