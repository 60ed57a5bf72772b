"""`draw_children`, alone and as the drafter of many steps."""

import itertools

import pytest
import torch

import oracle
from helpers import DRAFTINGS, DTYPES, INF, NAN, TRIALS, Q, follows, misaligned, repeated, schedule
from specdec_jit import draw_children, verify_tree
from toy import Toy


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [9, 5003, 140000])
def test_top_tokens_come_best_first_and_lowest_id_on_ties(device, dtype, size):
    logits = (torch.randn(2, 3, size) * 4).round().to(dtype)
    expected = logits.sort(descending=True, stable=True).indices[..., :6].int()
    assert torch.equal(draw_children(logits, torch.arange(3), 6, drafting=None), expected)
    assert torch.equal(
        draw_children(logits, torch.arange(3), 6, drafting="mixed", temperature=0), expected
    )


@pytest.mark.parametrize("drafting", DRAFTINGS)
def test_the_law_of_two_siblings(device, drafting):
    q = oracle.law(repeated(Q), 0.7)
    laws = {name: torch.outer(q, q) for name in DRAFTINGS}
    laws["without_replacement"] *= (1 - torch.eye(4)) / (1 - q[:, None])
    laws["mixed"] *= torch.outer(torch.arange(4) != 3, torch.arange(4) == 3)
    children = draw_children(
        repeated(Q, TRIALS, 1),
        torch.tensor([0]),
        2,
        drafting=drafting,
        temperature=0.7,
        seed=1,
        offset=0,
    )
    pairs = children[:, 0, 0] * 4 + children[:, 0, 1]
    assert [name for name in DRAFTINGS if follows(pairs, laws[name])] == [drafting]


@pytest.mark.parametrize("drafting", [None, *DRAFTINGS])
def test_children_that_cannot_exist(device, drafting):
    logits = torch.tensor([[0, -INF, 1], [0, NAN, 1], [0, 0, 0], [0, 0, 0]])[None]
    children = draw_children(
        logits, torch.tensor([0, 1, -1, 1024]), 4, drafting=drafting, temperature=1.0
    )[0]
    assert (children[1:] == -1).all()
    if drafting != "with_replacement":
        assert children[0].sort().values.tolist() == [-1, -1, 0, 2]


@pytest.mark.parametrize("drafting", DRAFTINGS)
@pytest.mark.parametrize("rule", ["token", "block"])
def test_two_steps_with_one_seed_for_drafter_and_verifier(device, drafting, rule):
    toy, parents, seed = (
        Toy(size=3, length=5, holes=0.3),
        [-1, 0, 0, 1, 1, 1, 2, 3],
        torch.arange(TRIALS),
    )

    def step(start, offset, draft_offset):
        def children(logits, count, node):
            randomness = {
                "drafting": drafting,
                "temperature": 1.0,
                "seed": seed,
                "offset": draft_offset,
            }
            return draw_children(logits[:, None], torch.tensor([node]), count, **randomness)[:, 0]

        tokens, prefixes = toy.draft_trees(start, parents, children)
        inputs = toy.target[prefixes], tokens, torch.tensor(parents), toy.draft[prefixes]
        return verify_tree(*inputs, drafting=drafting, rule=rule, seed=seed, offset=offset)

    first = step(seed * 0, 0, 0)
    start, offset = toy.prefixes(first.tokens)[:, -1], first.num_accepted + 1
    for draft_offset, exact in ((offset, True), (0, False)):
        second = step(start, offset, draft_offset)
        assert not second.status.any()
        text = toy.complete(torch.cat([first.tokens, second.tokens], 1))
        assert follows(text, toy.joint_law()) == exact


@pytest.mark.gpu
@pytest.mark.parametrize("drafting", DRAFTINGS)
@pytest.mark.parametrize("size", [9, 5003, 140000])
def test_every_backend_and_schedule_draws_alike(cuda, drafting, size):
    logits, nodes = (torch.randn(3, 5, size) * 5).bfloat16(), torch.arange(5)
    expected = draw_children(
        logits.cpu(), nodes.cpu(), 4, drafting=drafting, seed=2, offset=0, temperature=1.0
    ).tolist()
    for shape, rows in itertools.product([(0, 0), (1, 5), (16, 2)], [logits, misaligned(logits)]):
        with schedule(*shape):
            assert (
                draw_children(
                    rows, nodes, 4, drafting=drafting, seed=2, offset=0, temperature=1.0
                ).tolist()
                == expected
            )


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"count": 0}, "count"),
        ({"drafting": "top"}, "drafting"),
        ({"draft_logits": [2, 5]}, "draft_logits"),
        ({"nodes": [3]}, "nodes"),
    ],
)
def test_bad_arguments(device, changes, words):
    arguments = {"draft_logits": [1, 2, 5], "nodes": [2], "count": 1, "drafting": None} | changes
    logits, nodes = (
        torch.zeros(arguments.pop("draft_logits")),
        torch.zeros(arguments.pop("nodes")).int(),
    )
    with pytest.raises(ValueError, match=words):
        draw_children(logits, nodes, **arguments)
