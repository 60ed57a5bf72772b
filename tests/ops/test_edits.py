"""Penalties, biases and a minimum length give the bits of a float32 copy that has been edited."""

import pytest
import torch
import transformers as hf

from call_kinds import KINDS, mixed_batch, verify
from edits import EDITS, PENALTIES, on_a_copy, paths_to_nodes, random_edits
from helpers import (
    CONVENTIONS,
    DTYPES,
    INF,
    NAN,
    bound,
    chains,
    fields,
    history_of,
    mixed_filters,
    schedule,
)
from specdec_jit import Sampling, Status, TokenHistory, sample, verify_chain, verify_tree


def edited_batch(batch, size, dtype, kind, **amounts):
    arguments = mixed_batch(batch, size, dtype, kind) | {"logprobs": True}
    return arguments | random_edits(arguments["target_logits"], **amounts)


def outcome(arguments):
    return str(fields(verify(arguments)))  # as text, NaN equals itself


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: "-".join(map(str, kind)))
def test_every_kind_of_call_equals_one_on_an_edited_copy(device, kind, convention):
    cases = zip((9, 1024, 2500), DTYPES, (3, 900, 30), (2, 6, 300), (1, 2, 5), strict=True)
    for size, dtype, length, biases, teams in cases:
        arguments = edited_batch(8, size, dtype, kind, length=length, biases=biases)
        arguments["convention"] = convention
        with schedule(teams=teams, device=device):
            assert outcome(arguments) == outcome(on_a_copy(arguments)), size
    assert outcome(arguments) != outcome({k: v for k, v in arguments.items() if k not in EDITS})


@pytest.mark.parametrize("dtype", DTYPES)
def test_long_rows_and_the_longest_lists(device, dtype):
    kind = ("chain", "sampled", "token", True)
    arguments = edited_batch(3, 151936, dtype, kind, length=4000, biases=4096)
    assert outcome(arguments) == outcome(on_a_copy(arguments))


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_lists_that_crowd_into_few_tiles(device, convention):
    """Ids repeat, and two of the tiles share a stripe. Biases are added in the order given."""
    arguments = edited_batch(3, 133000, torch.float32, ("chain", "fixed", "token", False))
    crowded = torch.tensor([[1000], [1024 * 128 + 1000]]) + torch.arange(40)
    arguments["target_logits"][..., crowded.flatten()] += 30
    ids = crowded.flatten()[torch.randint(80, (3, 700))]
    values = torch.tensor([2.0**24, -(2.0**24)]).repeat(3, 350)
    values[:, 1::2] += torch.randint(2, (3, 350))
    arguments |= {"bias_ids": ids.repeat_interleave(2, 1)[:, :700], "bias_values": values}
    arguments |= {"stop_tokens": ids[:, :30].repeat(1, 34), "min_tokens": torch.tensor([0, 2, 9])}
    arguments |= {"draft_tokens": ids[:, 100 : 100 + arguments["draft_tokens"].shape[1]]}
    arguments["convention"] = convention
    assert outcome(arguments) == outcome(on_a_copy(arguments))


def test_a_request_without_penalties_leaves_its_history_unread(device):
    """Its bias lies in one tile, and the history has more entries in each than a warp has lanes."""
    logits, history = torch.zeros(2, 1, 3072), history_of([[*range(3072)]] * 2, [[-1]] * 2, 3072)
    logits[..., 2000] = 2
    edits = {"bias_ids": torch.tensor([[5], [-1]]), "bias_values": torch.tensor([[2.5], [0]])}
    sampling = Sampling(0, repetition_penalty=torch.tensor([1, 2.0]), history=history, **edits)
    assert sample(logits[:, 0], sampling=sampling).tolist() == [5, 2000]


@pytest.mark.parametrize("as_tree", [False, True])
def test_a_long_path_counts_each_of_its_drafts(device, as_tree):
    """Token 0 is on the path 600 times before the penalty has worn down its lead."""
    logits = torch.tensor([599.5, 0, -0.25]).expand(2, 701, 3)
    history = history_of([[-1]] * 2, [[-1], [0]], 3)
    sampling, text = Sampling(0, frequency_penalty=1, history=history), torch.zeros(2, 701).int()
    if as_tree:
        result = verify_tree(logits, text, torch.arange(701) - 1, sampling=sampling)
    else:
        result = verify_chain(logits, text[:, 1:], sampling=sampling)
    assert result.num_accepted.tolist() == [600, 599] and result.tokens[0, 600] == 1


@pytest.mark.parametrize("kind", [k for k in KINDS if k[-1] in (True, "ties")][::2], ids=str)
def test_a_request_without_edits_keeps_its_bits(device, kind):
    arguments = edited_batch(16, 3000, torch.bfloat16, kind)
    mixed = fields(verify(arguments))
    plain = fields(verify({k: v for k, v in arguments.items() if k not in EDITS}))
    assert {k: v[3::4] for k, v in mixed.items()} == {k: v[3::4] for k, v in plain.items()}
    assert mixed != plain


def test_slots_and_sample(device):
    logits, slots = torch.randn(12, 1, 50), torch.tensor([7, 0, 3, 3, 11])
    edits = random_edits(logits) | {"seed": torch.arange(12), "offset": torch.zeros(12).long()}
    rows = {"logits": logits[slots, 0]}
    in_order = rows | {name: value[slots] for name, value in edits.items()}
    by_slot = sample(**bound(rows | edits), slots=slots)
    assert by_slot.tolist() == sample(**bound(on_a_copy(in_order))).tolist()


@pytest.mark.parametrize(
    ("convention", "logits"),
    [
        ("transformers", [1.0, 1.25, -5.5, 3.0, 0.0]),
        ("vllm", [1.0, 1.25, -5.5, 3.0, 0.0]),
        ("sglang", [2.0, 4.75, -7.0, 3.0, 0.0]),
    ],
)
def test_a_worked_example(device, convention, logits):
    """Token 0 is in the prompt, token 1 twice in the output and biased, and token 2 once."""
    sampling = Sampling(
        seed=0,
        offset=0,
        convention=convention,
        repetition_penalty=2,
        presence_penalty=0.5,
        frequency_penalty=1,
        history=history_of([[0]] * 2000, [[1, 2, 1]] * 2000, 5),
        bias_ids=torch.tensor([1, -1]),
        bias_values=torch.tensor([4.5, NAN]),
    )
    rows = torch.tensor([2.0, 3, -2, 3, 0]).expand(2000, 1, 5)
    result = verify_chain(rows, torch.zeros(2000, 0).int(), sampling=sampling, logprobs=True)
    wanted = torch.tensor(logits).log_softmax(0)[result.tokens.long()]
    torch.testing.assert_close(result.logprobs, wanted)
    assert len(result.tokens.unique()) >= 3


def test_the_drafts_on_the_path_count(device):
    logits = torch.tensor([3.0, 0.5, 0]).expand(1, 6, 3)
    sampling = Sampling(0, frequency_penalty=1, history=TokenHistory(1, 3))
    result = verify_chain(logits, torch.tensor([[0, 0, 0, 1, 0]]), sampling=sampling)
    assert result.tokens.tolist() == [[0, 0, 0, 1, 0, 2]]


def test_a_stop_token_waits_for_min_tokens(device):
    logits = torch.tensor([0.0, 1, 9]).expand(4, 4, 3)
    sampling = Sampling(0, stop_tokens=torch.tensor([-1, 2]), min_tokens=torch.tensor([0, 1, 3, 4]))
    tokens = verify_chain(logits, torch.ones(4, 3).int(), sampling=sampling).tokens
    assert tokens.tolist() == [[2, -1, -1, -1], [1, 2, -1, -1], [1, 1, 1, 2], [1, 1, 1, 1]]
    assert sample(logits[:, 0], sampling=sampling).tolist() == [2, 1, 1, 1]


def test_transformers_processors_make_the_same_rows(device):
    arguments = chains(6, 4, 300, torch.bfloat16) | {"top_p": 0.9, "logprobs": True}
    logits = arguments["target_logits"]
    prompts, outputs = logits.topk(4).indices.flatten(1).chunk(2, 1)
    stops, biased = prompts[:2, 0], prompts[2:4, 1].unique()
    values = torch.tensor([2.5, -INF])[: len(biased)]
    processors = hf.LogitsProcessorList(
        [
            hf.SequenceBiasLogitsProcessor(
                {(i,): v for i, v in zip(biased.tolist(), values.tolist(), strict=True)}
            ),
            hf.RepetitionPenaltyLogitsProcessor(1.3),
            hf.MinNewTokensLengthLogitsProcessor(10, 12, stops, device),
        ]
    )
    paths = torch.tensor([paths_to_nodes(arguments, request)[-1] for request in range(6)])
    texts = torch.cat([prompts, outputs, paths], 1)
    copy = torch.stack([processors(texts[:, : 20 + n], logits[:, n].float()) for n in range(5)], 1)
    arguments["stop_tokens"] = stops
    edits = {"repetition_penalty": 1.3, "min_tokens": 2, "bias_ids": biased, "bias_values": values}
    ours = verify(arguments | edits | {"prompts": prompts, "outputs": outputs})
    theirs = verify(arguments | {"target_logits": copy})
    assert ours.tokens.tolist() == theirs.tokens.tolist()
    torch.testing.assert_close(ours.logprobs, theirs.logprobs)


@pytest.mark.parametrize(
    ("name", "value", "meant"),
    [
        *((name, x, "repetition" in name) for name in PENALTIES for x in (NAN, INF, -INF)),
        *(("repetition_penalty", value, 1) for value in (0, -1)),
        *(("bias_ids", token, -1) for token in (-2, 40, 2**40)),
        ("bias_values", NAN, -INF),
        ("top_p", NAN, 1),
        ("min_p", 2, 0),
    ],
)
def test_a_bad_entry_is_flagged_and_the_other_settings_hold(device, name, value, meant):
    arguments = chains(60, 0, 40, sampled=False) | mixed_filters(60) | {"temperature": 3.0}
    arguments |= random_edits(arguments["target_logits"])
    arguments["bias_ids"][:, 0] = 5
    entries = arguments[name].view(60, -1)[1::2, 0]
    entries.fill_(meant)
    wanted = verify(arguments)
    entries.fill_(value)
    result = verify(arguments)
    assert result.status.tolist() == [0, Status.BAD_SETTING] * 30
    assert torch.equal(result.tokens, wanted.tokens) and not wanted.status.any()


@pytest.mark.parametrize("min_tokens", [-1, torch.tensor([-5])])
def test_a_negative_minimum_length_is_none(device, min_tokens):
    own = min_tokens.to(device) if torch.is_tensor(min_tokens) else min_tokens
    sampling = Sampling(0, min_tokens=own, stop_tokens=torch.tensor([2]))
    result = verify_chain(torch.eye(3)[None, 2:], torch.zeros(1, 0).int(), sampling=sampling)
    assert result.tokens.item() == 2 and result.status.item() == 0


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize(
    ("settings", "token"),
    [
        ({"bias_ids": [40], "bias_values": [INF]}, 40),
        ({"bias_ids": [5, 40], "bias_values": [INF, 2.0]}, 7),  # a ban outweighs it
        ({"repetition_penalty": [1e31]}, 9),
        ({"repetition_penalty": [1e-35]}, 8),
        ({"repetition_penalty": [1e-44]}, 7),  # both overflow, and tie
    ],
)
def test_extreme_values_leave_the_minimum_length_in_force(device, convention, settings, token):
    logits = torch.zeros(1, 50)
    logits[0, [5, 7, 8, 9]] = torch.tensor([9.0, 5, 4, 3])
    logits[0, 8] += 2 * ("repetition_penalty" in settings)
    sampling = Sampling(
        0,
        min_tokens=9,
        stop_tokens=torch.tensor([5]),
        history=history_of(torch.tensor([[-1]]), torch.tensor([[7, 8]]), 50),
        convention=convention,
        **{name: torch.tensor(values) for name, values in settings.items()},
    )
    result = verify_chain(logits[:, None], torch.zeros(1, 0).int(), sampling=sampling)
    assert result.tokens.item() == token and result.status.item() == 0


def test_a_row_with_every_token_banned_is_flagged(device):
    sampling = Sampling(bias_ids=torch.arange(3), bias_values=torch.full((3,), -INF))
    result = verify_chain(torch.zeros(1, 1, 3), torch.zeros(1, 0).int(), sampling=sampling)
    assert result.status.item() == Status.BAD_TARGET


def test_a_bad_argument_is_named(device):
    history, ids, values = TokenHistory(2, 9), torch.zeros(2, 3).int(), torch.zeros(2, 3)
    for settings, error, message in [
        ({"presence_penalty": 1}, ValueError, "history is needed for presence_penalty"),
        ({"repetition_penalty": torch.ones(2)}, ValueError, "history is needed for repetition"),
        ({"repetition_penalty": 0, "history": history}, ValueError, "repetition_penalty must be"),
        ({"frequency_penalty": INF, "history": history}, ValueError, "must be finite"),
        ({"history": TokenHistory(3, 9)}, ValueError, "history must have 2 slots"),
        ({"history": ids}, TypeError, "history must be a specdec_jit.TokenHistory"),
        ({"bias_ids": ids}, ValueError, "bias_values is needed"),
        ({"bias_values": values}, ValueError, "bias_ids is needed"),
        ({"bias_ids": ids, "bias_values": values[0]}, ValueError, "bias_values must have shape"),
        ({"bias_ids": ids[:1], "bias_values": values[:1]}, ValueError, "bias_ids must have shape"),
        ({"bias_ids": values, "bias_values": values}, TypeError, "bias_ids must be int32"),
        ({"bias_ids": ids, "bias_values": values.half()}, TypeError, "bias_values must be float"),
        ({"bias_ids": ids, "bias_values": 1.0}, TypeError, "bias_values must be a tensor"),
        (
            {"bias_ids": torch.zeros(4097).int(), "bias_values": torch.zeros(4097)},
            ValueError,
            "bias_ids has more than 4096",
        ),
    ]:
        with pytest.raises(error, match=message):
            sample(torch.zeros(2, 9), sampling=Sampling(**settings))
