"""The law of what `verify_chain` emits, measured through the public API."""

import pytest
import torch

import oracle
from helpers import INF, TRIALS, P, Q, draw, follows, pack, repeated
from specdec_jit import sample, verify_chain
from toy import Toy


def drafted(toy, temperature, drafts=3):
    tokens, prefixes = toy.draft_chains(torch.zeros(TRIALS, dtype=torch.int64), drafts, temperature)
    return toy.target[prefixes], tokens, toy.draft[prefixes[:, :-1]]


def is_exact(toy, result, **settings):
    assert not result.status.any()
    return follows(toy.complete(result.tokens, **settings), toy.joint_law(**settings))


@pytest.mark.parametrize("draft_temperature", [0.0, 1.0])
def test_fixed_drafts_however_they_were_chosen(device, draft_temperature):
    toy = Toy()
    target, tokens, _draft = drafted(toy, draft_temperature)
    assert is_exact(
        toy, verify_chain(target, tokens, temperature=0.8, seed=1, offset=0), temperature=0.8
    )
    # Wrong: judging argmax drafts as if they had been sampled.
    assert not is_exact(toy, verify_chain(*drafted(toy, 0.0), seed=1, offset=0))


@pytest.mark.parametrize(
    ("temperature", "draft_temperature"), [(1.0, None), (0.7, None), (0.7, 1.3)]
)
def test_sampled_drafts(device, temperature, draft_temperature):
    toy = Toy()
    inputs = drafted(toy, draft_temperature or temperature)
    settings = {"temperature": temperature}
    result = verify_chain(
        *inputs, draft_temperature=draft_temperature, seed=2, offset=0, **settings
    )
    assert is_exact(toy, result, **settings)
    wrong = verify_chain(*inputs, draft_temperature=0.85, seed=2, offset=0, **settings)
    assert not is_exact(toy, wrong, **settings)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_draft_probabilities_need_not_sum_to_one(device, dtype):
    toy = Toy()
    weights = (toy.draft.exp() * 0.3).to(dtype)
    toy.draft = weights.float().log()
    target, tokens, draft = drafted(toy, 1.0)
    probs = draft.exp().to(dtype)
    assert is_exact(toy, verify_chain(target, tokens, draft_probs=probs, seed=3, offset=0))
    assert not is_exact(
        toy, verify_chain(target, tokens, draft_probs=probs.sqrt(), seed=3, offset=0)
    )


def test_ragged_chains_over_two_steps_with_one_seed_each(device):
    toy = Toy(size=3, length=5)
    seed, start = torch.arange(TRIALS), torch.zeros(TRIALS, dtype=torch.int64)

    def step(start, offset):
        tokens, prefixes = toy.draft_chains(start, 2, 1.0)
        tokens[::3, 1] = tokens[::7, 0] = -1
        draft = toy.draft[prefixes[:, :-1]]
        return verify_chain(toy.target[prefixes], tokens, draft, seed=seed, offset=offset)

    first = step(start, 0)
    for offset, exact in ((first.num_accepted + 1, True), (0, False)):
        second = step(toy.prefixes(first.tokens)[:, -1], offset)
        text = toy.complete(torch.cat([first.tokens, second.tokens], 1))
        assert follows(text, toy.joint_law()) == exact


def test_a_drafter_with_the_same_seed(device):
    seed = torch.arange(TRIALS)
    draft = repeated(Q, TRIALS, 3)
    tokens = torch.stack([sample(draft[:, j], seed=seed, offset=j) for j in range(3)], 1)
    result = verify_chain(repeated(P, TRIALS, 4), tokens, draft, seed=seed, offset=0)
    for column in result.tokens.T:
        assert follows(column[column >= 0], P)
    assert follows(result.num_accepted, [0.5, 0.25, 0.125, 0.125])
    redrawn = result.tokens[result.num_accepted == 0, 0]
    assert follows(redrawn, [0.8, 0.2, 0, 0])
    # Wrong: redrawing with the random numbers that chose the draft.
    shared = sample(repeated([0.8, 0.2, 0, 0], TRIALS), seed=seed, offset=0)[
        result.num_accepted == 0
    ]
    assert not follows(shared, [0.8, 0.2, 0, 0])


def test_a_draft_without_probabilities(device):
    target, tokens = repeated(P, TRIALS, 2), torch.full((TRIALS, 1), 3)
    result = verify_chain(target, tokens, seed=4, offset=0)
    assert follows(result.tokens[:, 0], P)
    assert follows(result.num_accepted, [0.95, 0.05])
    assert not follows(
        verify_chain(target, tokens, repeated(Q, TRIALS, 1), seed=4, offset=0).tokens[:, 0], P
    )


def test_a_placeholder_is_followed_by_the_target_itself(device):
    draft = repeated(P, TRIALS, 3).clone()
    draft[:, 1:] = float("nan")
    tokens = torch.tensor([1, -1, -1]).expand(TRIALS, 3)
    target = torch.stack([repeated(law, TRIALS) for law in (P, Q, P, P)], 1)
    result = verify_chain(target, tokens, draft, seed=5, offset=0)
    assert (result.num_accepted == 1).all() and not result.status.any()
    assert (result.tokens[:, 2:] == -1).all()
    assert follows(result.tokens[:, 1], Q)
    assert not follows(result.tokens[:, 1], P)


def test_the_residual_of_wide_rows(device):
    size, trials = 2500, 20000
    target, draft = torch.randn(2, size) * 2
    p, q = oracle.law(target), oracle.law(draft)
    tokens = draw(q.expand(trials, 1, size))
    result = verify_chain(
        target.expand(trials, 2, size), tokens, draft.expand(trials, 1, size), seed=6, offset=0
    )
    assert follows(result.tokens[:, 0], p)
    assert follows(result.tokens[result.num_accepted == 0, 0], (p - q).clamp(min=0))
    assert not follows(result.tokens[result.num_accepted == 0, 0], p)


FILTERS = [
    {},
    {"top_k": 3},
    {"top_p": 0.8},
    {"min_p": 0.3},
    {"top_k": 4, "top_p": 0.85, "min_p": 0.15},
]


@pytest.mark.parametrize("filters", FILTERS, ids=str)
@pytest.mark.parametrize("rule", ["match", "token", "block"])
@pytest.mark.parametrize("masked", [False, True])
def test_every_filter_with_every_rule(device, filters, rule, masked):
    toy = Toy(size=5, holes=0.25)
    target, tokens, draft = drafted(toy, 0.9)
    settings = {"temperature": 0.9, **filters}
    options = {"seed": 7, "offset": 0, **settings} | (
        {} if rule == "match" else {"draft_logits": draft, "rule": rule}
    )
    if masked:  # the holes come from the mask instead
        options["token_bitmask"], target = pack(target > -INF), target.nan_to_num(neginf=9)
    assert is_exact(toy, verify_chain(target, tokens, **options), **settings)
    wrong = options | {"top_k": 2}
    assert not is_exact(toy, verify_chain(target, tokens, **wrong), **settings)


def test_the_block_rule_accepts_more(device):
    inputs = drafted(Toy(), 1.0)
    token, block = (
        verify_chain(*inputs, rule=rule, seed=1, offset=0).num_accepted.float().mean()
        for rule in ("token", "block")
    )
    assert block > token + 0.02


@pytest.mark.parametrize("rule", ["token", "block"])
def test_a_filtered_drafter_for_a_filtered_target(device, rule):
    q = oracle.law(repeated(Q, TRIALS, 2), top_k=3).float()
    inputs = repeated(P, TRIALS, 3), draw(q)
    for column in verify_chain(
        *inputs, draft_probs=q, top_k=2, rule=rule, seed=8, offset=0
    ).tokens.T:
        assert follows(column[column >= 0], [0.625, 0.375, 0, 0])
    wrong = verify_chain(*inputs, repeated(Q, TRIALS, 2), top_k=2, rule=rule, seed=8, offset=0)
    assert not follows(wrong.tokens[:, 0], [0.625, 0.375, 0, 0])


@pytest.mark.parametrize("rule", ["token", "block"])
@pytest.mark.parametrize("draft_size", [3, 6])
def test_a_draft_vocabulary_of_another_size(device, rule, draft_size):
    q = [0.1, 0.2, 0.3, 0.1, 0.2, 0.1][:draft_size]
    draft = repeated(q, TRIALS, 2)
    tokens = draw(draft.softmax(-1))
    result = verify_chain(repeated(P, TRIALS, 3), tokens, draft, rule=rule, seed=9, offset=0)
    assert not result.status.any()
    assert follows(result.tokens[result.tokens >= 0], P)
    wrong = verify_chain(
        repeated(P, TRIALS, 3), tokens, draft, draft_temperature=2, rule=rule, seed=9, offset=0
    )
    assert not follows(wrong.tokens[wrong.tokens >= 0], P)


@pytest.mark.parametrize("rule", ["token", "block"])
def test_stopping_leaves_the_text_before_it_exact(device, rule):
    toy = Toy()
    inputs = drafted(toy, 1.0)
    cuts = {"stop_tokens": torch.tensor([2]), "max_tokens": torch.arange(TRIALS) % 5}
    assert is_exact(toy, verify_chain(*inputs, rule=rule, seed=10, offset=0, **cuts))
    assert not is_exact(
        toy, verify_chain(*inputs, rule=rule, seed=10, offset=0, draft_temperature=2, **cuts)
    )
