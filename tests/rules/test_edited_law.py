"""Whole texts follow the law of a model whose penalties count everything before each token."""

import copy
import itertools

import pytest
import torch

import oracle
from helpers import TRIALS, draw_siblings, follows, history_of
from specdec_jit import Sampling, verify_chain, verify_tree
from toy import Toy

PROMPT, OUTPUT = [3], [0, 0]
EDITS = {
    "repetition_penalty": 1.6,
    "presence_penalty": 0.4,
    "frequency_penalty": 0.7,
    "bias_ids": [2],
    "bias_values": [0.8],
}
PARENTS = [-1, 0, 0, 1, 1, 2, 3]


def edited(toy, convention, edits, counts_the_path=True):
    """The model that has the edits built in."""
    own = copy.deepcopy(toy)
    for length in range(toy.length):
        for text in itertools.product(range(toy.size), repeat=length):
            prefix, path = toy.prefixes(torch.tensor([text]))[0, -1], text * counts_the_path
            row = toy.target[prefix].cpu()
            with torch.device("cpu"):
                row = oracle.edited(row, path, PROMPT, OUTPUT, convention, **edits)
            own.target[prefix] = row
    return own


def step(toy, shape, drafting, rule, **settings):
    parents = PARENTS if shape == "tree" else [-1, 0, 1, 2]
    tokens, prefixes = toy.draft_trees(
        torch.zeros(TRIALS).long(), parents, lambda q, count, _: draw_siblings(q, count, drafting)
    )
    settings |= {name: torch.tensor(settings[name]) for name in ("bias_ids", "bias_values")}
    common = {
        "sampling": Sampling(
            seed=1, offset=0, history=history_of([PROMPT], [OUTPUT], toy.size), **settings
        ),
        "slots": torch.zeros(TRIALS).int(),
        "rule": rule,
        "draft_temperature": 1.0 if drafting else None,
    }
    # The requests share one slot and so its draft rows, which is why q is the same everywhere.
    p, q = toy.target[prefixes], toy.draft[:1].expand(1, len(parents), -1) if drafting else None
    if shape == "tree":
        return verify_tree(p, tokens, torch.tensor(parents), q, drafting=drafting, **common).tokens
    return verify_chain(p, tokens[:, 1:], None if q is None else q[:, 1:], **common).tokens


@pytest.mark.parametrize("is_dominant", [False, True], ids=["even", "dominant"])
@pytest.mark.parametrize(
    ("shape", "drafting", "rule", "convention"),
    [
        ("chain", None, "token", "transformers"),
        ("chain", "with_replacement", "token", "vllm"),
        ("chain", "with_replacement", "block", "sglang"),
        ("tree", None, "token", "sglang"),
        ("tree", "without_replacement", "token", "transformers"),
        ("tree", "mixed", "block", "vllm"),
    ],
)
def test_the_text_follows_the_edited_model(device, shape, drafting, rule, convention, is_dominant):
    toy, edits = Toy(holes=0), EDITS
    toy.draft[:] = torch.tensor([0.3, 0.0, 0.6, -0.4])
    if is_dominant:  # the other tokens have less than 1e-13 of the raw mass
        toy.target[:, 0] += 40
        edits = EDITS | {
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 20,
        }
    law = {"temperature": 0.9, "top_p": 0.93, "convention": convention}
    emitted = step(toy, shape, drafting, rule, **edits, **law)
    right, wrong = (edited(toy, convention, edits, counts) for counts in (True, False))
    assert follows(right.complete(emitted, **law), right.joint_law(**law))
    assert not follows(wrong.complete(emitted, **law), wrong.joint_law(**law))
