"""`propose` takes a `SparseLogits` as the whole rows in which all other tokens are impossible."""

import functools

import pytest
import torch

from edits import random_edits
from helpers import (
    CONVENTIONS,
    DRAFTINGS,
    DTYPES,
    INF,
    NAN,
    TRIALS,
    bound,
    each_tensor,
    follows,
    mixed_filters,
    pack,
    random_parents,
)
from specdec_jit import (
    DraftHead,
    DraftVocabulary,
    Sampling,
    SparseLogits,
    SparseProbs,
    propose,
    verify_chain,
)


def list_proposals(batch, size):
    """Each call returns the results from lists, and then from their whole rows."""
    kinds = []
    for turn, (length, keep) in enumerate([(64, 64), (256, 256), (1, 5), (40, 7), (64, 64)] * 2):
        logits = (torch.randn(batch, 2, length) * 8).round().sort(descending=True).values / 4
        ids = torch.rand(batch, 2, size).topk(length).indices
        if turn % 2:
            order = torch.randperm(length)
            ids, logits = ids[..., order].int(), logits[..., order]
            ids[..., 3::9], logits[1, 0, 0], logits[2, 1, -2:] = -1, NAN, INF
        logits = logits.to(DTYPES[turn % 3])
        rows = logits.new_full((batch, 2, size + 1), -INF)
        rows = rows.scatter(-1, ids.long() % (size + 1), logits)[..., :size]
        own = {"ids": ids, "logits": logits, "draft_logits": rows, "node": 1, "keep": keep}
        own |= {"seed": torch.arange(batch), "offset": 3, "convention": CONVENTIONS[turn % 3]}
        own |= mixed_filters(batch)
        if turn % 5 > 1:
            own |= {"children": 3, "drafting": DRAFTINGS[turn % 3]}
        if turn > 4:
            own |= random_edits(rows) | {"draft_tokens": ids[:, 0, :1].clamp(min=0).repeat(1, 4)}
        if turn == 7:
            own["parents"] = random_parents(4)
        if turn % 3 == 0:
            own["token_bitmask"] = pack(torch.rand(batch, 2, size) < 0.7)
        if turn % 4 == 0:
            own["map"] = torch.arange(size) * 2 if turn == 4 else torch.randperm(size)
        if turn == 3:
            own["slots"] = torch.arange(batch).roll(1) * 2 - 1
        kinds.append(own)

    def call(arguments, change=lambda tensor: tensor):
        arguments = each_tensor(arguments, change)
        lists = SparseLogits(arguments.pop("ids"), arguments.pop("logits"))
        with torch.device(lists.ids.device):
            if "map" in arguments:
                arguments["draft_vocabulary"] = DraftVocabulary(arguments.pop("map"))
            arguments, results = bound(arguments), []
            for rows in (lists, arguments["draft_logits"]):
                out = SparseProbs.empty(batch, 3, 9) if "slots" in arguments else None
                results.append(propose(**arguments | {"draft_logits": rows, "out": out}))
        return results

    return [functools.partial(call, kind) for kind in kinds]


def test_lists_give_what_their_whole_rows_give(device):
    for call in list_proposals(84, 1500):
        torch.testing.assert_close(*call(), rtol=1e-5, atol=0)


@pytest.mark.gpu
def test_the_gpu_gives_the_cpus_drafts():
    for call in list_proposals(84, 1500):
        on_gpu, on_cpu = call(torch.Tensor.cuda)[0], call()[0]
        torch.testing.assert_close(on_gpu, on_cpu, rtol=1e-5, atol=0, check_device=False)


def test_ids_are_translated_and_those_of_no_vocabulary_are_gaps(device):
    ids, logits = torch.tensor([[2**40, 3, -7, 1, 0]]), torch.tensor([[9.0, 8, 7, 1, 1]])
    lists, vocabulary = SparseLogits(ids, logits), DraftVocabulary(torch.tensor([70, 50, 60]))
    _, q = propose(lists, sampling=Sampling(), keep=3, draft_vocabulary=vocabulary)
    assert q.ids.tolist() == [[50, 70, -1]] and q.probs.tolist() == [[0.5, 0.5, 0]]
    mask = pack(torch.ones(1, 64, dtype=torch.bool))
    drafts, _ = propose(
        lists, sampling=Sampling(0), draft_vocabulary=vocabulary, token_bitmask=mask
    )
    assert drafts.tolist() == [50]


def test_a_token_that_is_listed_twice_is_flagged(device):
    lists = SparseLogits(torch.tensor([[[1, 0, 1]]]), torch.zeros(1, 1, 3))
    drafts, q = propose(lists, sampling=Sampling())
    assert verify_chain(torch.zeros(1, 2, 2), drafts, draft_probs=q).status.item()


def test_the_text_follows_the_target_whatever_the_head_misses(device):
    """The head lists half the tokens. Judging its drafts by its whole rows would be wrong."""
    weight, states, target = torch.randn(12, 8) / 3, torch.randn(1, 8), torch.randn(12)
    lists = SparseLogits(*(x.expand(TRIALS, 1, -1) for x in DraftHead(weight)(states, 6)))
    sampling, rows = Sampling(seed=0, offset=0), target.expand(TRIALS, 2, -1)
    drafts, q = propose(lists, 0, sampling=sampling)
    whole = (states @ weight.T).expand(TRIALS, 1, -1)
    right = verify_chain(rows, drafts, draft_probs=q, sampling=sampling).tokens[:, 0]
    wrong = verify_chain(rows, drafts, whole, sampling=sampling).tokens[:, 0]
    assert follows(right, target.softmax(-1)) and not follows(wrong, target.softmax(-1))


@pytest.mark.parametrize(
    ("ids", "logits", "keep", "message"),
    [
        (
            torch.zeros(2, 3).int(),
            torch.zeros(2, 4),
            1,
            r"draft_logits.ids must have shape \[2, 4\]",
        ),
        (torch.zeros(2, 4), torch.zeros(2, 4), 1, "draft_logits.ids must be int32 or int64"),
        (None, torch.zeros(2, 4), 1, "draft_logits.ids must be a tensor"),
        (torch.zeros(2, 257).int(), torch.zeros(2, 257), 1, "M from 1 to 256"),
        (torch.zeros(2, 4).int(), torch.zeros(2, 4), 0, "no whole rows"),
    ],
)
def test_bad_lists(ids, logits, keep, message):
    with pytest.raises((TypeError, ValueError), match=message):
        propose(SparseLogits(ids, logits), sampling=Sampling(), keep=keep)
