"""Verifications that together reach every kernel."""

import torch

from edits import random_edits
from helpers import DRAFTINGS, bound, chains, mixed_filters, pack, random_parents, trees
from specdec_jit import verify_chain, verify_tree

# How drafts were made, the rule, and whether every option is used, or only the filters, or only
# vLLM's on rows full of ties, or the filters and all edits.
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
    ("chain", "sampled", "token", "edits"),
    ("chain", "sampled", "block", "edits"),
    ("tree", "without_replacement", "block", "edits"),
    ("tree", "mixed", "token", "ties"),
    ("tree", None, "token", "filters"),
    ("tree", None, "token", False),
    ("tree", None, "typical", True),
    *(("tree", drafting, "block", False) for drafting in DRAFTINGS),
    *(("tree", drafting, "token", True) for drafting in DRAFTINGS[1:]),
]


def mixed_batch(batch, size, dtype, kind):
    shape, drafting, rule, options = kind
    if shape == "chain":
        arguments = chains(batch, 4, size, dtype, bool(drafting))
        arguments["draft_tokens"][1::4, 2] = -1
    else:
        arguments = trees(batch, random_parents(7), size, dtype, drafting)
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
