"""`DraftTuner` finds the best draft temperature, and `draft_invariant` keeps a seeded text."""

import pytest
import torch

import oracle
from edits import random_edits
from helpers import CONVENTIONS, INF, NAN, bound, capture, fields, follows, mixed_filters, pack
from specdec_jit import (
    DraftTuner,
    Logprobs,
    Sampling,
    SparseLogits,
    SparseProbs,
    propose,
    sample,
    verify_chain,
    verify_tree,
)

pytestmark = pytest.mark.usefixtures("device")

SIZE, DRAFTS = 2500, 2
SCALES = [0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.7, 1, 1.4, 2, 3]
FILTERS = [{}, {"temperature": 0.7, "top_k": 20, "top_p": 0.8}, {"top_p": 0.95}, {"min_p": 0.1}]


def rows(batch, noise=0.3):
    """Those of the target, whose few likely tokens have low ids, and the drafter's."""
    target = torch.randn(batch, DRAFTS + 1, SIZE)
    target[..., :1500:100] += 10 + torch.randn(batch, DRAFTS + 1, 15) * 1.5
    return target, target[:, :-1] + noise * torch.randn(batch, DRAFTS, SIZE)


def step(tuner, target, draft, sampling, **options):
    drafts, q = propose(draft, 0, sampling=sampling, tuner=tuner)
    return verify_chain(target, drafts, draft_probs=q, sampling=sampling, tuner=tuner, **options)


def chance(target, draft, scale, settings):
    """That the first draft stands."""
    own = settings | {"temperature": settings.get("temperature", 1.0) * scale}
    p, q = oracle.law(target[:, 0], **settings), oracle.law(draft[:, 0], **own)
    return torch.minimum(p, q).sum(-1).mean().item()


@pytest.mark.parametrize("settings", FILTERS, ids=str)
def test_it_settles_near_the_best_scale_and_follows_a_change(settings):
    tuner, sampling, trial = DraftTuner(DRAFTS), Sampling(**settings), rows(100)
    for factor, steps in [(0.3, 6), (2.0, 20)]:
        before = tuner.scales[0].item()
        for _ in range(steps):
            target, draft = rows(32)
            assert not step(tuner, target, draft * factor, sampling).status.any()
        chances = [
            chance(trial[0], trial[1] * factor, scale, settings)
            for scale in (before, tuner.scales[0].item(), *SCALES)
        ]
        assert chances[1] >= 0.98 * max(chances) > chances[0]


def test_each_node_has_its_own_scale_down_to_the_argmax():
    tuner = DraftTuner(DRAFTS + 1)
    for _ in range(8):
        target, draft = rows(40, noise=0)
        draft[:, 1] = draft[:, 1].argsort().argsort() / 1000  # It knows only the order.
        target[:, 1] *= 30
        step(tuner, target, draft, Sampling())
    assert tuner.scales.tolist() == [1, 0, 1]
    assert torch.equal(
        propose(draft, 0, sampling=Sampling(), tuner=tuner)[0][:, 1], draft[:, 1].argmax(-1).int()
    )
    tuner.reset()
    assert tuner.scales.tolist() == [1, 1, 1]


def taught(factor=0.4):
    tuner, (target, draft) = DraftTuner(DRAFTS), rows(64)
    step(tuner, target, draft * factor, Sampling())
    assert (tuner.scales < 0.7).all()
    return tuner


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_q_is_the_list_under_the_scaled_temperature(convention):
    tuner, draft, settings = taught(), rows(28)[1] * 0.3, mixed_filters(28)
    settings |= {"convention": convention, "seed": 1, "offset": 0}
    lists = SparseLogits(*draft.topk(64)[::-1])
    for logits in (draft, lists):
        drafts, q = propose(logits, 0, sampling=Sampling(**settings), tuner=tuner)
        for node, scale in enumerate(tuner.scales):
            own = Sampling(**settings | {"temperature": settings["temperature"] * scale})
            wanted = propose(SparseLogits(*(x[:, node] for x in lists)), node, sampling=own)
            assert torch.equal(drafts[:, node], wanted[0])
            torch.testing.assert_close(q.probs[:, node], wanted[1].probs)


def test_it_learns_from_the_edited_rows_of_a_slot_and_leaves_the_result_alone():
    """Without the mask and the bias, the drafter would be too sure."""
    tuner, store, slots = DraftTuner(DRAFTS), SparseProbs.empty(40, DRAFTS), torch.randperm(40)[:30]
    target, draft = rows(30, noise=0)
    mask = pack(torch.arange(SIZE).expand(30, DRAFTS + 1, -1) != 7)
    target[..., 7:9] = 15
    ban = {"bias_ids": torch.tensor([8]), "bias_values": torch.tensor([-INF])}
    sampling = Sampling(torch.full((40,), 0.8), seed=torch.arange(40), offset=0, **ban)
    drafts, q = propose(draft / 2, 0, sampling=sampling, tuner=tuner, slots=slots, out=store)
    order = torch.randperm(30)
    call = {"draft_probs": q._replace(drawn=None), "sampling": sampling, "slots": slots[order]}
    call |= {"cu_rows": torch.arange(31) * (DRAFTS + 1), "token_bitmask": mask.flatten(0, 1)}
    call |= {"target_logits": target[order].flatten(0, 1), "draft_tokens": drafts[order]}
    call |= {"logprobs": Logprobs(3, "raw"), "rule": "block"}
    assert fields(verify_chain(**call, tuner=tuner)) == fields(verify_chain(**call))
    assert tuner.scales.tolist() == pytest.approx([0.5, 0.5], rel=1e-4)


def test_nothing_is_learnt_from_greedy_broken_or_unproposed_rows():
    tuner, (target, draft) = DraftTuner(DRAFTS), rows(8)
    step(tuner, target, draft / 3, Sampling(0))
    step(tuner, target * NAN, draft / 3, Sampling())
    step(tuner, target, draft * NAN, Sampling())
    verify_chain(target, draft.argmax(-1), tuner=tuner)
    verify_chain(target[:, :1], draft.argmax(-1)[:, :0], tuner=tuner)
    verify_chain(target[:0], draft.argmax(-1)[:0], tuner=tuner)
    assert tuner.scales.tolist() == [1, 1]


@pytest.mark.parametrize("batch", [1, 70, 200, 1300])
def test_any_batch_teaches_it_the_same_each_time(batch):
    target, draft = (x[..., :300] for x in rows(batch, noise=0))
    temperature = (torch.arange(batch) % 2 == (batch > 1)).float()
    tuners = DraftTuner(DRAFTS), DraftTuner(DRAFTS)
    for tuner in tuners * 5:
        step(tuner, target, draft / 4, Sampling(temperature, seed=1, offset=0))
    assert torch.equal(*(tuner._tunings for tuner in tuners))
    assert tuners[0].scales[0].item() == pytest.approx(0.25, rel=0.2)


@pytest.mark.parametrize("rule", ["token", "block"])
def test_the_text_follows_the_target_while_the_scales_move(rule):
    """Each token depends on the one before. The wrong rule verifies under the untuned q."""
    count, size, length = 30_000, 4, 4
    table, drafter = torch.randn(size, size), torch.randn(size, size) / 4
    drafter += table / 3
    banned = torch.arange(size) == 1
    edited = oracle.law(table.masked_fill(banned, -INF), 0.9, top_p=0.95)
    law = torch.einsum("a,ab,bc,cd->abcd", edited[0], edited, edited, edited)

    def texts(is_wrong):
        tuner, seen = taught(), set()
        text = torch.zeros(count, 1 + length * (DRAFTS + 1), dtype=torch.int64)
        offset, mask = torch.zeros(count).long(), pack(~banned.expand(count, DRAFTS + 1, -1))
        sampling = Sampling(0.9, top_p=0.95, seed=3, offset=offset)
        for turn in range(length):
            q, chain = SparseProbs.empty(count, DRAFTS, 4), [text.gather(1, offset[:, None])[:, 0]]
            for node in range(DRAFTS):
                logits = drafter[chain[-1]] * (1, 6)[turn % 2]
                own = {"sampling": sampling, "out": q, "token_bitmask": mask[:, 0]}
                chain.append(propose(logits, node, **own, tuner=tuner)[0].long())
                if is_wrong:
                    propose(logits, node, **own)
            chain = torch.stack(chain, 1)
            result = verify_chain(
                *(table[chain], chain[:, 1:]),
                **{"draft_probs": q._replace(drawn=None), "token_bitmask": mask, "rule": rule},
                **{"sampling": sampling, "tuner": tuner},
            )
            columns = offset[:, None] + 1 + torch.arange(DRAFTS + 1)
            text.scatter_(1, columns, result.tokens.long().clamp(min=0))
            offset += result.num_accepted + 1
            seen.add(tuner.scales[0].item())
        assert len(seen) > 1
        return (text[:, 1 : 1 + length] * size ** torch.arange(length).flip(0)).sum(1)

    assert follows(texts(False), law) and not follows(texts(True), law)


@pytest.mark.gpu
def test_a_captured_step_goes_on_learning(device):
    if device.type != "cuda":
        pytest.skip("CUDA graphs need a GPU")
    tuner, eager, (target, draft) = DraftTuner(DRAFTS), DraftTuner(DRAFTS), rows(16)
    sampling, draft = Sampling(top_p=0.9, seed=1, offset=0), draft / 3
    step(DraftTuner(DRAFTS), target, draft, sampling)
    graph, result = capture(lambda: step(tuner, target, draft, sampling))
    for _ in range(5):
        graph.replay()
        assert fields(result) == fields(step(eager, target, draft, sampling))
    assert torch.equal(tuner.scales, eager.scales) and tuner.scales[0] < 0.5


def test_misuse_is_named():
    tuner, (target, draft), sampling = DraftTuner(1), rows(2), Sampling()
    for message, call in {
        "tuner is for chains": lambda: propose(draft, 0, sampling=sampling, tuner=tuner, keep=0),
        "one child": lambda: propose(
            draft, 0, sampling=sampling, tuner=tuner, children=2, drafting="mixed"
        ),
        "node is needed": lambda: propose(draft[:, 0], sampling=sampling, tuner=DraftTuner(2)),
        "room for 1 of 1 nodes": lambda: propose(draft[:, 0], 1, sampling=sampling, tuner=tuner),
        "tuner has 1 nodes": lambda: verify_chain(target, draft.argmax(-1), tuner=tuner),
        "must be a specdec_jit.DraftTuner": lambda: propose(draft, 0, sampling=sampling, tuner=1),
        "seed is needed": lambda: propose(draft, 0, sampling=Sampling(draft_invariant=True)),
        "nodes must be from 1": lambda: DraftTuner(0),
        "slots must be at least 1": lambda: DraftTuner(1, slots=0),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def plain_tokens(target, settings):
    return torch.stack(
        [
            sample(target[:, j], sampling=Sampling(**settings | {"offset": settings["offset"] + j}))
            for j in range(DRAFTS + 1)
        ],
        1,
    )


@pytest.mark.parametrize("rule", ["token", "block"])
@pytest.mark.parametrize("drawing", [{}, {"keep": 0}, {"keep": 3}, {"tuner": True}], ids=str)
def test_an_invariant_text_is_the_one_without_drafts(drawing, rule):
    target, draft = rows(140, noise=1)
    chosen = torch.arange(140) % 3 > 0
    settings = mixed_filters(140) | {"seed": torch.arange(140), "offset": 11}
    drawing = {"tuner": taught()} if "tuner" in drawing else drawing

    def tokens(invariant):
        sampling = Sampling(**settings, draft_invariant=invariant)
        drafts, q = propose(draft, 0, sampling=sampling, **drawing)
        result = verify_chain(target, drafts, draft_probs=q, sampling=sampling, rule=rule)
        assert not result.status.any()
        return result.tokens

    mixed, others = tokens(chosen), tokens(False)
    is_plain = [((x == plain_tokens(target, settings)) | (x < 0)).all(1) for x in (mixed, others)]
    assert is_plain[0][chosen].all() and not is_plain[1][chosen].all()
    assert torch.equal(mixed[~chosen], others[~chosen])
    assert torch.equal(mixed[chosen], tokens(True)[chosen])


def test_an_invariant_tree_has_the_likeliest_children_and_edits_still_apply():
    target = rows(20)[0]
    own = random_edits(target) | {"seed": torch.arange(20), "offset": 5, "draft_invariant": True}
    sampling = bound(own | {"logits": target})["sampling"]
    plain = Sampling(seed=1, offset=0, draft_invariant=True)
    drawing = {"children": 2, "drafting": "without_replacement"}
    children, q = propose(target, 0, sampling=plain, **drawing)
    assert torch.equal(children, target.topk(2).indices.int())
    tree = target, torch.cat([children[:, 0, :1], children[:, 0]], 1), torch.tensor([-1, 0, 0])
    result = verify_tree(*tree, draft_probs=q, drafting=drawing["drafting"], sampling=sampling)
    assert fields(result) == fields(verify_tree(*tree, sampling=sampling))


@pytest.mark.parametrize("settings", FILTERS, ids=str)
def test_invariant_drafts_stand_more_often_than_the_argmax(settings):
    target, draft = rows(1000)
    sampling = Sampling(**settings, seed=torch.arange(1000), offset=7, draft_invariant=True)
    ours, argmax = (
        verify_chain(target, drafts, sampling=sampling).num_accepted.float().mean()
        for drafts in (propose(draft, 0, sampling=sampling)[0], draft.argmax(-1))
    )
    assert ours > argmax + 0.2


def test_a_bool_tensor_is_read_at_each_call():
    draft, flags = rows(50)[1], torch.zeros(50, dtype=torch.bool)
    sampling = Sampling(seed=1, offset=0, draft_invariant=flags)
    before = propose(draft, 0, sampling=sampling)[0]
    flags.fill_(True)
    wanted = propose(draft, 0, sampling=Sampling(seed=1, offset=0, draft_invariant=True))[0]
    assert torch.equal(propose(draft, 0, sampling=sampling)[0], wanted)
    assert not torch.equal(before, wanted)
