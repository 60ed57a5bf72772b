"""A program that is written the obvious way gets the target's law, or an error with the remedy."""

import pytest
import torch

from helpers import DRAFTINGS, INF, P, Q, follows, pack, repeated
from specdec_jit import (
    DenseProbs,
    DraftVocabulary,
    Sampling,
    SparseProbs,
    draw_children,
    propose,
    sample,
    verify_chain,
    verify_tree,
)
from toy import Toy

REQUESTS = 20_000
CHAIN, TREE = [-1, 0, 1], [-1, 0, 0, 1, 1]

keeps = pytest.mark.parametrize("keep", [0, 3])
rules = pytest.mark.parametrize("rule", ["token", "block"])


def test_a_seed_needs_an_offset(device):
    logits, ids = torch.zeros(1, 1, 4), torch.zeros(1, 1).int()
    for call in (
        lambda **own: sample(logits[0], **own),
        lambda **own: sample(logits[0], sampling=Sampling(**own)),
        lambda **own: verify_chain(logits, ids[:, :0], **own),
        lambda **own: verify_tree(logits, ids, ids[0] - 1, **own),
        lambda **own: propose(logits, 0, sampling=Sampling(**own)),
        lambda **own: draw_children(logits, ids, 1, drafting="mixed", **own),
    ):
        with pytest.raises(ValueError, match=r"offset is needed for seed.*offset=0"):
            call(seed=1, temperature=1.0)
        call(seed=1, temperature=1.0, offset=0), call(seed=1, temperature=0)


def test_draw_children_assumes_neither_a_way_of_drafting_nor_a_temperature(device):
    arguments = torch.zeros(1, 1, 4), torch.zeros(1).int(), 1
    with pytest.raises(ValueError, match=r"drafting is required.*None for the top tokens"):
        draw_children(*arguments, temperature=0.7)
    with pytest.raises(ValueError, match="temperature is needed for drafting"):
        draw_children(*arguments, drafting="mixed")


@keeps
def test_propose_assumes_a_node_only_where_there_is_no_other(device, keep):
    rows, seeded = torch.zeros(2, 3, 4), Sampling(seed=1, offset=0)
    store = (SparseProbs if keep else DenseProbs).empty(2, 3, 4)
    propose(rows[:, 0], sampling=Sampling(), keep=keep)
    propose(rows, sampling=seeded, out=store)
    for logits, more in [
        (rows[:, 0], {"sampling": seeded}),
        (rows[:, :2], {"sampling": seeded}),
        (rows[:, 0], {"sampling": Sampling(), "out": store}),
        (rows[:, 0], {"sampling": seeded, "out": type(store)(*(x[:, 1] for x in store))}),
        (rows[:, :1], {"sampling": seeded, "out": type(store)(*(x[:, 1:2] for x in store))}),
    ]:
        with pytest.raises(ValueError, match="node is needed"):
            propose(logits, keep=keep, **more)
    with pytest.raises(ValueError, match="out is needed for slots"):
        propose(rows, 0, sampling=seeded, keep=keep, slots=torch.tensor([1, 0]))


def pruned_text(toy, parents, drafting, rule, keep, is_dropped, *, packs=False, remembers=True):
    """Two steps. `is_dropped(tokens, q)` is asked about each node's children."""
    offset, texts = torch.zeros(REQUESTS).long(), torch.zeros(REQUESTS, 0).int()
    sampling, is_tree = Sampling(seed=torch.arange(REQUESTS), offset=offset), parents != CHAIN
    store = (SparseProbs if keep else DenseProbs).empty(
        REQUESTS, len(parents) - (not is_tree), keep or toy.size
    )
    store = store if remembers else store._replace(drawn=None)
    for _ in range(2):
        tokens = torch.zeros(REQUESTS, len(parents)).int()
        prefixes = toy.prefixes(texts)[:, -1:].repeat(1, len(parents))
        for node in sorted(set(parents[1:])):
            children = [n for n, parent in enumerate(parents) if parent == node]
            logits = toy.draft[prefixes[:, node]]
            drawn, _ = propose(
                logits,
                node,
                sampling=sampling,
                out=store,
                children=len(children),
                drafting=drafting,
            )
            q = logits.softmax(-1).gather(1, drawn.long().clamp(min=0))
            tokens[:, children] = drawn.masked_fill(
                is_dropped(drawn, q) | (tokens[:, [node]] < 0), -1
            )
            prefixes[:, children] = toy.extend(prefixes[:, node, None], drawn)
        logits = toy.target[prefixes].masked_fill(tokens[..., None] < 0, torch.nan)
        options = {"draft_probs": store, "sampling": sampling, "rule": rule}
        if packs:
            has_row = tokens.ge(0).flip(1).cumsum(1).flip(1) > 0
            logits = logits[has_row]
            options["cu_rows"] = torch.nn.functional.pad(has_row.sum(1).cumsum(0), (1, 0))
        if is_tree:
            result = verify_tree(
                logits, tokens, torch.tensor(parents), drafting=drafting, **options
            )
        else:
            result = verify_chain(logits, tokens[:, 1:], **options)
        assert not remembers or not result.status.any()
        assert result.tokens.ge(0).sum(1).equal(result.num_accepted + 1)
        texts = torch.cat([texts, result.tokens], 1)
        offset += result.num_accepted + 1
    return texts


DROPPED = {
    "by a grammar": lambda tokens, q: tokens % 2 == 0,
    "as unlikely": lambda tokens, q: q < 0.3,
}


@keeps
@rules
@pytest.mark.parametrize("why", DROPPED)
@pytest.mark.parametrize(
    ("parents", "drafting"),
    [(CHAIN, DRAFTINGS[0]), *((TREE, drafting) for drafting in DRAFTINGS)],
    ids=["chain", *DRAFTINGS],
)
def test_drafts_that_are_dropped_for_their_tokens(device, parents, drafting, rule, keep, why):
    toy = Toy()

    def is_exact(**changes):
        packs = why == "as unlikely"
        texts = pruned_text(
            toy, parents, drafting, rule, keep, DROPPED[why], packs=packs, **changes
        )
        return follows(toy.complete(texts), toy.joint_law())

    assert is_exact() and not is_exact(remembers=False)


@rules
def test_whole_rows_carry_their_own_temperature_vocabulary_and_mask(device, rule):
    ids, allowed = torch.tensor([3, 0, 2]), torch.tensor([True, True, False, True])
    heat = torch.tensor([0.0, 1e-30, 0.5, 2.0]).repeat(REQUESTS // 4)
    drafts, q = propose(
        repeated(Q[:3], REQUESTS, 1),
        sampling=Sampling(heat),
        keep=0,
        draft_vocabulary=DraftVocabulary(ids),
        token_bitmask=pack(allowed.expand(REQUESTS, 1, 4)),
    )
    wanted = torch.tensor([Q[1], 0, 0, Q[0]]) ** 0.5
    assert follows(drafts[3::4, 0], (wanted / wanted.sum()).tolist())
    target = repeated(P, REQUESTS, 2)
    result = verify_chain(target, drafts, draft_probs=q, rule=rule)
    assert follows(result.tokens[:, 0], P) and not result.status.any()
    # Wrong: the same rows, without their temperatures.
    rows = torch.tensor([Q[1], 0, 0, Q[0]]).log().expand(REQUESTS, 1, 4)
    assert not follows(verify_chain(target, drafts, rows, rule=rule).tokens[:, 0], P)


def test_whole_rows_give_the_drafts_of_draw_children(device):
    logits, slots = torch.randn(3, 2, 2500).bfloat16(), torch.tensor([4, 0, 2])
    settings = {"temperature": torch.rand(5) + 0.5, "seed": torch.arange(5)}
    own = {name: value[slots] for name, value in settings.items()}
    wanted = draw_children(logits, torch.tensor([1, 2]), 3, drafting="mixed", offset=7, **own)
    common = {"sampling": Sampling(**settings, offset=7), "children": 3, "drafting": "mixed"}
    for node in (1, torch.tensor(1), torch.tensor([1, 2]), torch.tensor([[1, 2]] * 3).int()):
        store = DenseProbs.empty(5, 4, 2600)
        assert propose(logits, node, slots=slots, out=store, **common)[0].equal(wanted)
        law = (logits / own["temperature"][:, None, None]).softmax(-1)
        torch.testing.assert_close(store.log_weights[slots, 1:3].softmax(-1)[..., :2500], law)
        assert store.log_weights[[1, 3]].eq(-INF).all()
    lost, _ = propose(
        logits[:, 0], torch.tensor([0, 4, 0]), slots=slots * 2 - 2, out=store, **common
    )
    assert lost.ge(0).all(1).tolist() == [False, False, True]


def test_a_store_gets_lists_as_long_as_its_own(device):
    _, q = propose(torch.zeros(1, 1, 999), sampling=Sampling(), out=SparseProbs.empty(1, 1, 256))
    assert q.ids.ge(0).sum() == 256


@rules
def test_a_wider_drafters_padding_is_rejected_like_any_impossible_draft(device, rule):
    drafts, q = propose(repeated([*Q, 0.5, 0.5], REQUESTS, 1), sampling=Sampling())
    result = verify_chain(repeated(P, REQUESTS, 2), drafts, draft_probs=q, rule=rule)
    assert drafts.ge(4).any() and not result.status.any()
    assert follows(result.tokens[:, 0], P) and not follows(result.tokens[:, 0], Q)


def test_a_count_of_log_probabilities_is_not_taken_for_a_flag(device):
    with pytest.raises(TypeError, match=r"logprobs .* Logprobs\(top=5\)"):
        verify_chain(torch.zeros(1, 1, 9), torch.zeros(1, 0).int(), logprobs=5)
