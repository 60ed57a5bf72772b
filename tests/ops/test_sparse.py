"""A `SparseProbs` as q decides like the same dense q, and its faults are flagged."""

import pytest
import torch

import oracle
from call_kinds import KINDS, mixed_batch, verify
from helpers import INF, NAN, P, Q, as_lists, bound, chains, follows, repeated
from ops.test_propose import dense
from specdec_jit import DraftVocabulary, SparseProbs, Status, verify_chain, verify_tree

SPARSE = [kind for kind in KINDS if "sparse" in str(kind[1])]


@pytest.mark.parametrize("kind", SPARSE, ids=lambda kind: "-".join(map(str, kind)))
@pytest.mark.parametrize("size", [9, 3000])
def test_the_same_drafts_stand_as_with_a_dense_q(device, kind, size):
    arguments = mixed_batch(60, size, torch.bfloat16, kind)
    sparse = verify(arguments)
    q = SparseProbs(arguments.pop("draft_ids"), arguments["draft_probs"])
    whole = verify(arguments | {"draft_probs": dense(q, size).float()})
    assert torch.equal(sparse.num_accepted, whole.num_accepted) and sparse.num_accepted.any()
    assert torch.equal(sparse.status, whole.status)


@pytest.mark.parametrize("filters", [{}, {"top_k": 30}, {"top_p": 0.9}], ids=str)
@pytest.mark.parametrize("size", [2500, 135000])
def test_the_residual_of_wide_rows(device, filters, size):
    trials, likely = 4000 if size < 10000 else 1500, torch.randperm(size)[:40]
    likely[:12] = torch.arange(12) * 3 + size // 2**17 * 2**17  # these share lanes
    target = torch.randn(size).index_copy(0, likely, torch.rand(40) + 12)
    q = SparseProbs(likely[::2], torch.rand(20) ** 3)
    p, listed = oracle.law(target, **filters), dense(q, size) / q.probs.sum()
    tokens = q.ids[torch.multinomial(q.probs, trials, replacement=True)]
    result = verify_chain(
        *(target.expand(trials, 2, size), tokens[:, None]),
        draft_probs=SparseProbs(*(x.expand(trials, 1, 20) for x in (q.ids, q.probs))),
        seed=6,
        offset=0,
        **filters,
    )
    redrawn = result.tokens[result.num_accepted == 0, 0]
    assert follows(result.tokens[:, 0], p) and follows(redrawn, (p - listed).clamp(min=0))
    assert not follows(redrawn, p)


@pytest.mark.parametrize("rule", ["token", "block"])
@pytest.mark.parametrize(
    ("ids", "probs"),
    [
        pytest.param([3, 1, 3], [0.2, 0.3, 0.5], id="repeated"),
        pytest.param([3, 1, 2**22], [0.2, 0.3, 0.5], id="past any vocabulary"),
        pytest.param([3, 1, -2], [0.2, 0.3, 0.5], id="negative id"),
        pytest.param([3, 1, 2**32], [0.2, 0.3, 0.5], id="past 32 bits"),
        pytest.param([0, 1, -1], [0.2, 0.3, 0.5], id="draft not listed"),
        pytest.param([3, 1, 0], [0.0, 0.3, 0.5], id="draft impossible"),
        pytest.param([3, 1, 0], [0.2, NAN, 0.5], id="nan"),
        pytest.param([3, 1, 0], [0.2, INF, 0.5], id="infinite"),
        pytest.param([3, 1, 0], [0.2, -0.1, 0.5], id="negative"),
        pytest.param([-1, -1, -1], [0.2, 0.3, 0.5], id="empty"),
    ],
)
def test_a_bad_list_is_flagged_and_the_target_draws_alone(device, rule, ids, probs):
    q = SparseProbs(*(torch.tensor(x).expand(3000, 1, 3) for x in (ids, probs)))
    for law, top_k in ((P, 0), ([0.625, 0.375, 0, 0], 2)):
        result = verify_chain(
            repeated(P, 3000, 2), torch.full((3000, 1), 3), draft_probs=q, rule=rule, top_k=top_k
        )
        assert result.status.eq(Status.BAD_DRAFT).all() and not result.num_accepted.any()
        assert follows(result.tokens[:, 0], law) and not follows(result.tokens[:, 0], Q)


def test_a_repeated_id_is_found_anywhere_in_a_long_list(device):
    ids = (torch.arange(256) * 64).repeat(257, 1)
    ids[torch.arange(256), torch.arange(256)] = ids[0].roll(101)
    q = SparseProbs(ids[:, None], torch.ones(257, 1, 256))
    result = verify_chain(torch.zeros(257, 2, 2**14), ids[:, 9:10], draft_probs=q)
    assert result.status.tolist() == [Status.BAD_DRAFT] * 256 + [0]


def test_a_fixed_sibling_that_is_not_listed_is_flagged_and_ignored(device):
    q = SparseProbs(*(torch.tensor(x).expand(9000, 3, 2) for x in ([2, 3], [0.4, 0.6])))
    tokens = torch.nn.functional.pad(2 + (torch.rand(9000, 1) < 0.6), (1, 1))
    result = verify_tree(
        repeated(P, 9000, 3), tokens, torch.tensor([-1, 0, 0]), draft_probs=q, drafting="mixed"
    )
    assert torch.equal(result.status == Status.BAD_DRAFT, result.num_accepted == 0)
    assert follows(result.tokens[:, 0], P) and not follows(result.tokens[:, 0], Q)


def test_a_bad_argument_is_named(device):
    good = as_lists(chains(2, 3, 50, keep=4), 4)
    for changes, error, message in [
        ({"draft_ids": good["draft_ids"][..., :3]}, ValueError, r"draft_probs.ids must have shape"),
        ({"draft_ids": good["draft_probs"]}, TypeError, "draft_probs.ids must be int32 or int64"),
        ({"draft_ids": None}, TypeError, "must have both ids and probs"),
        ({"draft_probs": torch.ones(2, 3, 257)}, ValueError, "with M from 1 to 256"),
        ({"draft_logits": torch.ones(2, 3, 50)}, ValueError, "exclude each other"),
        ({"draft_temperature": 0.5}, ValueError, "applies only to draft_logits"),
        ({"draft_vocabulary": DraftVocabulary(torch.arange(4))}, ValueError, "the target's"),
        ({"rule": "typical"}, ValueError, "takes neither"),
    ]:
        with pytest.raises(error, match=message):
            verify_chain(**bound(good | changes))
