"""The law of what `verify_tree` emits, measured through the public API."""

import pytest
import torch

import oracle
from helpers import DRAFTINGS, NAN, TRIALS, P, Q, draw_siblings, follows, repeated
from specdec_jit import Status, verify_chain, verify_tree
from toy import Toy

PARENTS = [-1, 0, 0, 1, 0, 1, 2, 3, 3]


@pytest.mark.parametrize("drafting", [None, *DRAFTINGS])
@pytest.mark.parametrize("rule", ["token", "block"])
@pytest.mark.parametrize("filters", [{}, {"top_k": 3, "top_p": 0.9}], ids=str)
def test_every_way_of_drafting(device, drafting, rule, filters):
    toy = Toy(holes=0.25)
    start = torch.zeros(TRIALS, dtype=torch.int64)
    tokens, prefixes = toy.draft_trees(
        start, PARENTS, lambda q, n, _: draw_siblings(q, n, drafting)
    )

    def is_exact(**options):
        result = verify_tree(
            toy.target[prefixes],
            tokens,
            torch.tensor(PARENTS),
            seed=1,
            offset=0,
            **filters,
            **options,
        )
        return not result.status.any() and follows(
            toy.complete(result.tokens, **filters), toy.joint_law(**filters)
        )

    draft = toy.draft[prefixes]
    assert is_exact(draft_logits=draft if drafting else None, drafting=drafting, rule=rule)
    other = "mixed" if drafting == "with_replacement" else "with_replacement"
    assert not is_exact(draft_logits=draft, drafting=other, rule=rule)
    assert not is_exact(rule="typical")


def test_fixed_children_are_accepted_with_their_probability(device):
    tokens = torch.tensor([0, 1, 2]).expand(TRIALS, 3)
    result = verify_tree(repeated(P, TRIALS, 3), tokens, torch.tensor([-1, 0, 0]), seed=2, offset=0)
    assert follows(result.nodes[:, 1] + 1, [0.55, 0, 0.3, 0.15])
    assert follows(result.tokens[:, 0], P)
    assert not follows(result.tokens[result.num_accepted == 0, 0], P)


@pytest.mark.parametrize("drafting", ["without_replacement", "mixed"])
@pytest.mark.parametrize("rule", ["token", "block"])
def test_a_draft_so_peaked_that_one_minus_q_cancels(device, drafting, rule):
    draft = torch.tensor([0.0, -25, -26, -24, -27]).expand(TRIALS, 4, 5)
    target = [0.05, 0.1, 0.3, 0.15, 0.4]
    tokens = torch.nn.functional.pad(draw_siblings(draft[:, 0], 3, drafting), (1, 0))
    inputs = repeated(target, TRIALS, 4), tokens, torch.tensor([-1, 0, 0, 0]), draft
    result = verify_tree(*inputs, drafting=drafting, rule=rule, seed=3, offset=0)
    assert follows(result.tokens[:, 0], target) and not result.status.any()
    wrong = verify_tree(
        *inputs, drafting=drafting, rule=rule, seed=3, offset=0, draft_temperature=0.8
    )
    assert not follows(wrong.tokens[:, 0], target)


@pytest.mark.parametrize("rule", ["token", "block"])
def test_a_mixed_node_whose_fixed_child_is_cut_off(device, rule):
    draft = repeated(Q, TRIALS, 3)
    tokens = torch.nn.functional.pad(draw_siblings(draft[:, 0], 2, "mixed"), (1, 0))

    def verify(tokens):
        inputs = repeated(P, 2 * TRIALS), tokens, torch.tensor([-1, 0, 0]), draft
        cu_rows = torch.arange(TRIALS + 1) * 2
        return verify_tree(*inputs, drafting="mixed", cu_rows=cu_rows, rule=rule, seed=5, offset=0)

    result = verify(tokens)
    assert follows(result.tokens[:, 0], P) and not result.status.any()
    forgotten = tokens.index_fill(1, torch.tensor([2]), -1)
    assert not follows(verify(forgotten).tokens[:, 0], P)


@pytest.mark.parametrize("is_tree", [False, True])
def test_a_broken_row_is_flagged_only_where_the_walk_ends(device, is_tree):
    target, draft = repeated(P, 2000, 3).clone(), repeated(Q, 2000, 3)
    target[:, 1] = NAN
    tokens = torch.tensor([0, 3, 3]).expand(2000, 3)  # the first draft stands one time in eight
    if is_tree:
        inputs = target, tokens, torch.tensor([-1, 0, 1]), draft
        result = verify_tree(*inputs, drafting="with_replacement", rule="block", seed=6, offset=0)
    else:
        result = verify_chain(target, tokens[:, 1:], draft[:, 1:], rule="block", seed=6, offset=0)
    assert follows(result.num_accepted, [7, 1]) and not follows(result.num_accepted, [1, 1])
    assert torch.equal(result.status, result.num_accepted * Status.BAD_TARGET)
    assert result.tokens[result.status != 0, 1].eq(0).all()


def test_a_broken_row_on_a_path_that_typical_acceptance_gives_up(device):
    target = repeated(P, 1, 4).clone()
    target[:, 1] = NAN
    tokens, parents = torch.tensor([[0, 0, 1, 0]]), torch.tensor([-1, 0, 0, 2])
    result = verify_tree(target, tokens, parents, rule="typical")
    assert result.nodes.tolist() == [[0, 2, 3, -1]] and result.status.item() == 0


@pytest.mark.parametrize("drafting", DRAFTINGS)
def test_wide_rows(device, drafting):
    size, trials = 2100, 10000
    target, draft = torch.randn(2, size) * 4
    draft = (draft + 2 * target).expand(trials, 4, size)
    tokens = torch.nn.functional.pad(draw_siblings(draft[:, 0], 3, drafting), (1, 0))
    inputs = target.expand(trials, 4, size), tokens, torch.tensor([-1, 0, 0, 0]), draft
    first = verify_tree(*inputs, drafting=drafting, seed=4, offset=0).tokens[:, 0]
    assert follows(first, oracle.law(target))
    assert not follows(first, oracle.law(target, 1.1))
