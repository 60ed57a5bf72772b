"""The q of `propose` remembers its drafts, so a verification knows what has been done to them."""

import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import DRAFTINGS, DTYPES, NAN, chains, fields, schedule
from specdec_jit import (
    DenseProbs,
    Finish,
    Logprobs,
    Sampling,
    SparseProbs,
    Status,
    propose,
    verify_chain,
    verify_tree,
)

PARENTS = [-1, 0, 0, 0, 1, 1]
keeps = pytest.mark.parametrize("keep", [0, 9])


def pruned_step(batch, size, dtype, keep, is_tree):
    """A call that draws drafts, drops some, and packs the rows of the others."""
    target = chains(batch, 5, size, dtype)["target_logits"]
    rows = 1 + torch.arange(batch) * 5 % 6
    packed = target[torch.arange(6) < rows[:, None]]
    tensors = target, packed, torch.nn.functional.pad(rows.cumsum(0), (1, 0))
    tensors += torch.rand(batch, 6) < 0.3, torch.tensor(PARENTS), torch.arange(batch)

    def call(change=lambda tensor: tensor):
        target, packed, cu_rows, dropped, parents, seed = map(change, tensors)
        sampling = Sampling(0.9, top_p=0.95, seed=seed, offset=3)
        common = {"sampling": sampling, "cu_rows": cu_rows, "rule": "block", "logprobs": True}
        if not is_tree:
            drafts, q = propose(target[:, :5], 0, sampling=sampling, keep=keep)
            drafts = drafts.masked_fill(dropped[:, 1:], -1)
            return verify_chain(packed, drafts, draft_probs=q, **common)
        drafting = {"drafting": "without_replacement"}
        children, q = propose(target, 0, sampling=sampling, keep=keep, children=3, **drafting)
        tokens = children[:, [0, 0, 0, 0, 1, 1], [0, 0, 1, 2, 0, 1]].masked_fill(dropped, -1)
        return verify_tree(packed, tokens, parents, draft_probs=q, **drafting, **common)

    return call


@keeps
@pytest.mark.parametrize("is_tree", [False, True])
def test_no_schedule_or_backend_changes_a_pruned_step(device, keep, is_tree):
    for size, dtype in zip((70, 1024, 5003), DTYPES, strict=True):
        call = pruned_step(24, size, dtype, keep, is_tree)
        with torch.device("cpu"):
            expected = call(torch.Tensor.cpu)
        assert not expected.status.any()
        for shape in [(0, 0, 0), (1, 4, 1), (2, 2, 2), (4, 2, 3, 1), (1, 2, 6)]:
            with schedule(*shape, device=device):
                result = call()
            assert result.tokens.tolist() == expected.tokens.tolist()
            assert result.num_accepted.tolist() == expected.num_accepted.tolist()


def drawn_chain(keep, batch=64):
    """The drafter is the target, so every draft stands."""
    logits, sampling = torch.randn(batch, 4, 9), Sampling(seed=torch.arange(batch), offset=0)
    drafts, q = propose(logits[:, :3], 0, sampling=sampling, keep=keep)
    return logits, drafts, functools.partial(verify_chain, draft_probs=q, sampling=sampling)


@keeps
@pytest.mark.parametrize("rule", ["token", "block"])
def test_a_dropped_draft_that_stands_is_the_last_token_and_needs_no_row(device, keep, rule):
    logits, drafts, verify = drawn_chain(keep)
    logits[:, 2:] = NAN
    padded = torch.cat([drafts[:, :1], drafts[:, :1] * 0 - 1, drafts[:, :1] * 0 + 10**8], 1)
    result = verify(logits, padded, rule=rule, logprobs=Logprobs(1))
    assert result.tokens[:, :2].equal(drafts[:, :2]) and result.tokens[:, 2:].eq(-1).all()
    assert result.num_accepted.eq(1).all() and not result.status.any()
    wanted = logits[:, :2].log_softmax(-1).gather(2, drafts[:, :2, None].long())[..., 0]
    torch.testing.assert_close(result.logprobs[:, :2], wanted)


def test_a_dropped_stop_token_finishes_its_request(device):
    logits, sampling = torch.eye(4)[None, 1:3] * 99, Sampling(stop_tokens=torch.tensor([1]))
    drafts, q = propose(logits[:, :1], sampling=sampling)
    result = verify_chain(logits, drafts * 0 - 1, draft_probs=q, sampling=sampling)
    assert result.tokens.tolist() == [[1, -1]] and result.num_emitted.item() == 1
    assert result.finish.item() == Finish.STOP


@keeps
def test_drafts_that_nobody_has_touched_give_the_same_result_without_the_memory(device, keep):
    target, draft = torch.randn(2, 50, 4, 30)
    sampling = Sampling(seed=torch.arange(50), offset=0)
    drafts, q = propose(draft[:, :3], 0, sampling=sampling, keep=keep)
    results = (
        fields(verify_chain(target, drafts, draft_probs=own, sampling=sampling, rule="block"))
        for own in (q, q._replace(drawn=None))
    )
    assert next(results) == next(results)


@pytest.mark.parametrize("store", [SparseProbs, DenseProbs])
def test_a_step_that_draws_nothing_does_not_judge_the_last_ones_drafts(device, store):
    logits, slots, q = torch.zeros(300, 3, 8), torch.randperm(300), store.empty(300, 2, 8)
    common = {"sampling": Sampling(), "slots": slots}
    drafts, _ = propose(logits[:, :2], out=q, **common)
    assert verify_chain(logits, drafts, draft_probs=q, **common).tokens[:, :2].equal(drafts)
    again = verify_chain(logits, drafts * 0 - 1, draft_probs=q, **common).tokens[:, 0]
    assert (again == drafts[:, 0]).float().mean() < 0.25


@pytest.mark.parametrize("store", [SparseProbs, DenseProbs])
def test_a_shorter_step_clears_what_the_verification_of_a_copy_has_left(device, store):
    logits, q = torch.zeros(300, 3, 8), store.empty(300, 2, 8)
    old, _ = propose(logits[:, :2], sampling=Sampling(), out=q)
    verify_chain(logits, old, draft_probs=store(*(part.clone() for part in q)))
    drafts = torch.full_like(old, -1)
    drafts[:, 0], _ = propose(logits[:, 0], 0, sampling=Sampling(), out=q)
    tokens = verify_chain(logits, drafts, draft_probs=q).tokens
    assert tokens[:, 0].equal(drafts[:, 0]) and (tokens[:, 1] == old[:, 1]).float().mean() < 0.25


@keeps
def test_a_replaced_draft_is_flagged_and_the_drawn_one_is_judged(device, keep):
    logits, drafts, verify = drawn_chain(keep)
    edited = drafts.clone()
    edited[::2, 1] = (drafts[::2, 1] + 1) % 9
    result = verify(logits, edited)
    assert result.status.tolist() == [Status.BAD_DRAFT, 0] * 32
    assert result.tokens[:, :2].equal(drafts[:, :2])
    assert result.num_accepted.tolist() == [1, 3] * 32


def test_a_greedy_requests_drafts_may_be_edited_at_will(device):
    logits, sampling = torch.randn(2, 2, 9), Sampling(torch.tensor([0.0, 1.0]))
    for keep in (0, 9):
        drafts, q = propose(logits[:, :1], sampling=sampling, keep=keep)
        result = verify_chain(logits, (drafts + 1) % 9, draft_probs=q, sampling=sampling)
        assert result.status.tolist() == [0, Status.BAD_DRAFT]


@given(
    st.sampled_from([0, 9]),
    st.sampled_from(DRAFTINGS),
    st.sampled_from(DRAFTINGS),
    st.lists(st.integers(0, 2), min_size=1, max_size=4),
)
def test_siblings_are_flagged_unless_they_are_the_first_that_were_drawn(
    keep, drawn_as, told, order
):
    logits, sampling = torch.randn(40, 1 + len(order), 9), Sampling(seed=1, offset=0)
    children, q = propose(logits, 0, sampling=sampling, keep=keep, children=3, drafting=drawn_as)
    given = children[:, 0, order]
    parents = torch.tensor([-1] + [0] * len(order))
    tokens = torch.nn.functional.pad(given, (1, 0))
    result = verify_tree(logits, tokens, parents, draft_probs=q, drafting=told, sampling=sampling)
    is_prefix = (given[:, :3] == children[:, 0, : len(order)]).all(1) & (len(order) <= 3)
    is_alike = drawn_as == told or (len(order) == 1 and "mixed" not in (drawn_as, told))
    is_whole = drawn_as != "mixed" or len(order) == 3
    assert result.status.eq(0).tolist() == (is_prefix & is_alike & is_whole).tolist()


def test_a_bad_memory_is_named(device):
    logits, drafts, verify = drawn_chain(9)
    q = verify.keywords["draft_probs"]
    for drawn, error, words in [
        (q.drawn[:, :2], ValueError, r"draft_probs.drawn must have shape \[64, 3"),
        (q.drawn.float(), TypeError, "draft_probs.drawn must be int32"),
    ]:
        with pytest.raises(error, match=words):
            verify(logits, drafts, draft_probs=q._replace(drawn=drawn))
    q.drawn.random_(-(2**31), 2**31)
    tokens = verify(logits, drafts).tokens
    assert tokens[:, 0].ge(0).all() and tokens.le(8).all()
