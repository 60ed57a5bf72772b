"""Texts follow the target when `propose` drafts them from lists that lack some of its tokens."""

import functools

import numpy as np
import pytest
import torch

import oracle
from helpers import DRAFTINGS, INF, bound, follows, history_of, pack
from ops.test_propose import dense
from rules.test_edited_law import EDITS, OUTPUT, PROMPT, edited
from rules.test_enumeration import SIZE, tree_error
from specdec_jit import Sampling, SparseProbs, TokenHistory, propose, verify_chain, verify_tree
from toy import Toy

REQUESTS = 20_000
CHAIN, TREE = [-1, 0, 1], [-1, 0, 0, 1, 1]
WAYS = [(CHAIN, DRAFTINGS[0]), *((TREE, drafting) for drafting in DRAFTINGS)]
LAW = {"temperature": 0.9, "top_p": 0.97}
BIASES = "bias_ids", "bias_values"

ways = pytest.mark.parametrize(("parents", "drafting"), WAYS, ids=["chain", *DRAFTINGS])
rules = pytest.mark.parametrize("rule", ["token", "block"])


@functools.cache
def laws_after(prefix):
    """The target's law, the q of `propose`, and the drafter's whole law, under a grammar."""
    rng = np.random.default_rng([len(prefix), *prefix])
    target, draft = torch.tensor(rng.normal([2, 0, -1], 0.5, (2, SIZE))).float()
    allowed = torch.arange(SIZE) != (sum(prefix) + 3) % 5
    p, whole = (
        oracle.law(oracle.edited(x.where(allowed, -INF), prefix, PROMPT, OUTPUT, **EDITS), **LAW)
        for x in (target, draft)
    )
    arguments = EDITS | LAW | {name: torch.tensor(EDITS[name]) for name in BIASES}
    arguments |= {"history": history_of([[]], [OUTPUT], SIZE), "token_bitmask": pack(allowed[None])}
    arguments |= {"draft_tokens": torch.tensor([prefix]).long(), "node": len(prefix), "keep": 2}
    q = dense(propose(draft[None], **bound(arguments))[1], SIZE)[0]
    torch.testing.assert_close(q, oracle.likeliest(whole, 2), rtol=1e-5, atol=0)
    return p.numpy(), (q / q.sum()).numpy(), whole.numpy()


@ways
@rules
def test_by_enumeration(parents, drafting, rule):
    p, q, whole = (lambda prefix, n=n: laws_after(prefix)[n] for n in range(3))
    assert tree_error((p, q), 0, parents, drafting, rule, steps=1 + (parents == CHAIN)) < 1e-12
    # Wrong: drawing from the list, and verifying against the row that it was cut from.
    assert tree_error((p, q, whole), 0, parents, drafting, rule) > 1e-4


def two_steps(toy, parents, drafting, rule, options, keep=3, forgets_the_offset=False):
    """With a grammar, the toy's impossible tokens come from a mask instead."""
    offset, texts = torch.zeros(REQUESTS).long(), torch.zeros(REQUESTS, 0).int()
    settings, history = LAW | {"seed": torch.arange(REQUESTS), "offset": offset}, None
    if options == "penalties":
        history = TokenHistory(REQUESTS, toy.size)
        history._table[:] = history_of([PROMPT], [OUTPUT], toy.size)._table
        settings |= EDITS | {name: torch.tensor(EDITS[name]) for name in BIASES}
    sampling, is_tree = Sampling(**settings, history=history), parents != CHAIN
    store = SparseProbs.empty(REQUESTS, len(parents) - (not is_tree), keep)
    tree = {"parents": torch.tensor(parents), "drafting": drafting} if is_tree else {}

    def rows_of(model, prefixes):
        mask = pack(toy.target[prefixes] > -INF) if options == "grammar" else None
        logits = model[prefixes].nan_to_num(neginf=9) if options == "grammar" else model[prefixes]
        return logits, {"token_bitmask": mask, "sampling": sampling}

    for _ in range(2):
        tokens = torch.zeros(REQUESTS, len(parents)).int()
        drafts = tokens if is_tree else tokens[:, 1:]
        prefixes = toy.prefixes(texts)[:, -1:].repeat(1, len(parents))
        for node in sorted(set(parents[1:])):
            children = [n for n, parent in enumerate(parents) if parent == node]
            logits, common = rows_of(toy.draft, prefixes[:, node])
            common |= {"children": len(children), "draft_tokens": drafts, "keep": keep, **tree}
            tokens[:, children], _ = propose(logits, node, out=store, **common)
            prefixes[:, children] = toy.extend(prefixes[:, node, None], tokens[:, children])
        logits, common = rows_of(toy.target, prefixes)
        verify = verify_tree if is_tree else verify_chain
        result = verify(logits, drafts, draft_probs=store, rule=rule, **tree, **common)
        assert not result.status.any()
        texts = torch.cat([texts, result.tokens], 1)
        offset += 0 if forgets_the_offset else result.num_accepted + 1
        if history:
            history.extend(result.tokens)
    return texts


@ways
@rules
@pytest.mark.parametrize("options", ["plain", "penalties", "grammar"])
def test_the_text_of_two_steps(device, parents, drafting, rule, options):
    toy = Toy(holes=0.2 if options == "grammar" else 0)
    model = edited(toy, "transformers", EDITS) if options == "penalties" else toy

    def is_exact(**changes):
        texts = two_steps(toy, parents, drafting, rule, options, **changes)
        return follows(model.complete(texts, **LAW), model.joint_law(**LAW))

    assert is_exact(keep=2 if parents == CHAIN else 3)
    assert not is_exact(forgets_the_offset=True)
