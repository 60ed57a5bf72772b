"""Log-probabilities, stopping, slots and draft vocabularies."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oracle
from helpers import DTYPES, INF, NAN, chains, draw, each_tensor, fields, mixed_filters
from specdec_jit import DraftVocabulary, Finish, Status, sample, verify_chain


def certain(*tokens):
    """Rows whose only possible tokens these are."""
    return torch.eye(10)[torch.tensor(tokens)].log()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("sampled", "rule"), [(False, "token"), (True, "token"), (True, "block")])
def test_logprobs_are_those_of_the_unfiltered_target(device, dtype, sampled, rule):
    arguments = chains(20, 3, 5000, dtype, sampled) | mixed_filters(20) | {"rule": rule}
    result = verify_chain(**arguments, logprobs=True)
    assert torch.equal(result.tokens, verify_chain(**arguments).tokens)
    for b, temperature in enumerate(arguments["temperature"].tolist()):
        law, tokens = oracle.law(arguments["target_logits"][b], temperature or 1), result.tokens[b]
        expected = law[torch.arange(4), tokens].log().masked_fill(tokens < 0, 0)
        torch.testing.assert_close(result.logprobs[b].double(), expected, rtol=1e-5, atol=2e-6)


def test_a_stop_token_ends_the_run_only_if_it_is_emitted(device):
    logits = torch.stack([certain(5, 2, 7, 8, 9), certain(5, 6, 7, 8, 9), certain(2, 2, 2, 2, 2)])
    logits[0, 2] = NAN  # as after a grammar has ended
    result = verify_chain(logits, torch.tensor([[5, 2, 7, 8]] * 3), stop_tokens=torch.tensor([2]))
    assert fields(result) == {
        "tokens": [[5, 2, -1, -1, -1], [5, 6, -1, -1, -1], [2, -1, -1, -1, -1]],
        "num_accepted": [2, 1, 0],
        "status": [0, 0, 0],
        "num_emitted": [2, 2, 1],
        "finish": [Finish.STOP, Finish.NONE, Finish.STOP],
    }


@given(sampled=st.booleans(), width=st.sampled_from([0, 1, 3, 40]), drafts=st.integers(0, 5))
def test_cutting_equals_cutting_afterwards(device, sampled, width, drafts):
    arguments = chains(16, drafts, 6, sampled=sampled)
    stops, budget = torch.randint(-1, 2 * width + 4, (16, width)), torch.randint(7, (16,))
    cut = verify_chain(**arguments, stop_tokens=stops, max_tokens=budget)
    for b, whole in enumerate(verify_chain(**arguments).tokens.tolist()):
        text, finish = [], Finish.NONE if budget[b] else Finish.LENGTH
        for token in whole:
            if token >= 0 and not finish:
                text.append(token)
                finish = (
                    Finish.STOP if token in stops[b] else Finish.LENGTH * (len(text) == budget[b])
                )
        assert cut.tokens[b].tolist() == text + [-1] * (drafts + 1 - len(text))
        assert (cut.num_emitted[b], cut.finish[b]) == (len(text), finish)


def test_a_negative_budget_is_flagged(device):
    result = verify_chain(certain(1)[None], torch.zeros(1, 0).int(), max_tokens=torch.tensor([-3]))
    assert (result.tokens.item(), result.status.item()) == (-1, Status.BAD_SETTING)


@pytest.mark.parametrize("rule", ["token", "block"])
def test_slots_index_everything_that_an_engine_keeps(device, rule):
    kept = chains(9, 3, 3000) | mixed_filters(9) | {"rule": rule}
    kept |= {"stop_tokens": torch.randint(3000, (9, 900)), "max_tokens": torch.arange(9) + 1}
    kept["draft_temperature"] = torch.rand(9) + 0.5
    slots = torch.tensor([7, 0, 3, 8], dtype=torch.int32)
    gathered = each_tensor(kept, lambda x: x[slots])
    per_step = {name: gathered[name] for name in ("target_logits", "draft_tokens")}
    assert fields(verify_chain(**kept | per_step, slots=slots)) == fields(verify_chain(**gathered))

    rows, names = per_step["target_logits"][:, 0], ["seed", "offset", *mixed_filters(1)]
    by_slot = sample(rows, slots=slots, **{name: kept[name] for name in names})
    assert torch.equal(by_slot, sample(rows, **{name: gathered[name] for name in names}))

    wild = verify_chain(**kept | per_step, slots=torch.tensor([9, 0, -1, 2**40]))
    assert wild.status.tolist() == [Status.BAD_LAYOUT, 0, Status.BAD_LAYOUT, Status.BAD_LAYOUT]


@pytest.mark.parametrize("rule", ["token", "block"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [1000, 140000])
def test_a_mapped_draft_equals_the_scattered_one(device, rule, dtype, size):
    arguments = chains(24, 3, size, dtype) | mixed_filters(24) | {"rule": rule}
    ids = torch.randperm(size - 5)[: size * 3 // 4]
    narrow = arguments["draft_logits"][..., ids]
    arguments["draft_tokens"] = ids[draw(narrow.float().softmax(-1))]
    arguments["draft_logits"].fill_(-INF)[..., ids] = narrow
    mapped = arguments | {"draft_logits": narrow, "draft_vocabulary": DraftVocabulary(ids)}
    assert fields(verify_chain(**mapped)) == fields(verify_chain(**arguments))


@pytest.mark.parametrize("rule", ["token", "block"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shorter", ["target_logits", "draft_logits"])
@pytest.mark.parametrize(("size", "cut"), [(1024, 1000), (140000, 5000)])
def test_missing_ids_have_no_probability(device, rule, dtype, shorter, size, cut):
    arguments = chains(24, 3, size, dtype) | {"rule": rule}
    arguments[shorter][..., cut:] = -INF
    arguments["draft_tokens"] = draw(arguments["draft_logits"].float().softmax(-1))
    result = verify_chain(**arguments | {shorter: arguments[shorter][..., :cut]})
    assert fields(result) == fields(verify_chain(**arguments))
    assert not result.status.any()
