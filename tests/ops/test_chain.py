"""What `verify_chain` does with particular inputs."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oracle
from helpers import DTYPES, INF, NAN, P, chains, each_tensor, fields, misaligned, repeated
from specdec_jit import Status, VerifyResult, sample, verify_chain

shapes = {
    "batch": st.integers(1, 5),
    "drafts": st.integers(0, 6),
    "size": st.sampled_from([1, 2, 7, 1000, 1024, 3001, 4096]),
    "dtype": st.sampled_from(DTYPES),
}


@given(**shapes)
def test_greedy_equals_the_oracle(device, batch, drafts, size, dtype):
    arguments = chains(batch, drafts, size, dtype)
    result = verify_chain(**arguments, temperature=0)
    picks = oracle.law(arguments["target_logits"], 0).argmax(-1).tolist()
    expected = list(map(oracle.follow, picks, arguments["draft_tokens"].tolist()))
    assert result.tokens.tolist() == expected
    assert result.num_accepted.tolist() == [drafts - row.count(-1) for row in expected]


@given(**shapes)
def test_fixed_drafts_never_change_the_text(device, batch, drafts, size, dtype):
    arguments = chains(batch, drafts, size, dtype, sampled=False)
    temperature = torch.tensor([0.9, 0, 0.4, 1.5, 1])[:batch]
    rows, seed, offset = (arguments[name] for name in ("target_logits", "seed", "offset"))
    plain = [
        sample(rows[:, j], temperature=temperature, seed=seed, offset=offset + j)
        for j in range(drafts + 1)
    ]
    picks = torch.stack(plain, 1).tolist()
    expected = list(map(oracle.follow, picks, arguments["draft_tokens"].tolist()))
    assert verify_chain(**arguments, temperature=temperature).tokens.tolist() == expected


@given(**shapes, sampled=st.booleans(), lengths=st.lists(st.integers(0, 6), min_size=5, max_size=5))
def test_packed_rows_equal_padded_ones(device, batch, drafts, size, dtype, sampled, lengths):
    arguments = chains(batch, drafts, size, dtype, sampled)
    lengths = torch.tensor(lengths[:batch]).clamp(max=drafts)
    exists = torch.arange(drafts + 1) <= lengths[:, None]
    padded = arguments["draft_tokens"].masked_fill(~exists[:, 1:], -1)
    cu_rows = torch.nn.functional.pad((lengths + 1).cumsum(0), (1, 0)).int()
    packed = arguments | {"target_logits": arguments["target_logits"][exists]}
    expected = verify_chain(**arguments | {"draft_tokens": padded})
    assert fields(verify_chain(**packed, cu_rows=cu_rows)) == fields(expected)
    assert (expected.num_accepted <= lengths).all()
    assert torch.equal((expected.tokens >= 0).sum(1).int(), expected.num_accepted + 1)


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_result_depends_on_its_own_request_alone(device, sampled, dtype):
    arguments = chains(24, 4, 20000, dtype, sampled) | {"temperature": torch.rand(24).round() * 0.9}
    tokens = verify_chain(**arguments).tokens
    for rows in ([5], [3, 5, 5, 0], list(range(23, -1, -1))):
        chosen = each_tensor(arguments, lambda x, rows=rows: x[rows])
        assert torch.equal(verify_chain(**chosen).tokens, tokens[rows])
    shifted = each_tensor(arguments, lambda x: misaligned(x) if x.dim() == 3 else x)
    assert torch.equal(verify_chain(**shifted).tokens, tokens)


def test_changing_one_seed_changes_one_row(device):
    logits, tokens, seed = torch.zeros(8, 1, 5000), torch.zeros(8, 0).int(), torch.arange(8)
    before = verify_chain(logits, tokens, seed=seed, offset=0).tokens
    seed[5] = 99
    changed = verify_chain(logits, tokens, seed=seed, offset=0).tokens != before
    assert changed.flatten().nonzero().tolist() == [[5]]


def test_a_request_without_drafts_is_plain_sampling(device):
    arguments = chains(32, 2, 100)
    arguments["draft_tokens"][:] = -1
    plain = sample(
        arguments["target_logits"][:, 0], seed=arguments["seed"], offset=arguments["offset"]
    )
    assert torch.equal(verify_chain(**arguments).tokens[:, 0], plain)


@pytest.mark.parametrize("rule", ["token", "block"])
@pytest.mark.parametrize("logprobs", [False, True])
@pytest.mark.parametrize("top_k", [0, 5])
def test_a_draft_distribution_may_have_no_rows(device, rule, logprobs, top_k):
    arguments = chains(32, 0, 3001, torch.bfloat16, sampled=False)
    target, no_tokens = arguments["target_logits"], arguments["draft_tokens"]
    settings = {"seed": arguments["seed"], "offset": 0, "top_k": top_k, "temperature": 3.0}
    for q in target[:, :0], target.new_empty(32, 0, 3001):
        result = verify_chain(target, no_tokens, q, rule=rule, logprobs=logprobs, **settings)
        assert torch.equal(result.tokens[:, 0], sample(target[:, 0], **settings))
        assert not result.status.any()


def test_a_greedy_drafter_counts_as_fixed(device):
    arguments = chains(32, 3, 100)
    fixed = verify_chain(**arguments | {"draft_logits": None})
    assert fields(verify_chain(**arguments, draft_temperature=0)) == fields(fixed)


def test_equal_laws_accept_everything_up_to_the_longest_chain(device):
    logits = torch.randn(2, 1024, 50)
    result = verify_chain(logits, torch.randint(50, (2, 1023)), logits[:, :-1])
    assert result.num_accepted.tolist() == [1023, 1023]


def test_forms_of_ids_and_settings(device):
    arguments = chains(6, 3, 300) | {"temperature": torch.rand(6) + 0.5, "offset": torch.arange(6)}
    expected = fields(verify_chain(**arguments))
    for name, change in [
        ("draft_tokens", lambda x: x.int()),
        ("draft_tokens", lambda x: x.T.contiguous().T),
        ("temperature", lambda x: x.double()),
        ("temperature", lambda x: x[:, None]),
        ("seed", lambda x: x.repeat_interleave(3)[::3]),
        ("offset", lambda x: x.int()),
        ("target_logits", lambda x: x.transpose(0, 2).contiguous().transpose(0, 2)),
        ("target_logits", lambda x: x.clone().requires_grad_()),
    ]:
        assert fields(verify_chain(**arguments | {name: change(arguments[name])})) == expected


def test_target_and_draft_of_different_dtypes(device):
    arguments = chains(16, 3, 4096, torch.bfloat16)
    wider = arguments | {"draft_logits": arguments["draft_logits"].float()}
    assert fields(verify_chain(**wider)) == fields(verify_chain(**arguments))


def test_out_is_overwritten_whole_and_inputs_not_at_all(device):
    arguments = chains(5, 3, 2000)
    before = each_tensor(arguments, torch.clone)
    guarded = torch.full((7, 9), 77, dtype=torch.int32)
    out = VerifyResult(guarded[1:6, 1:5], guarded[1:6, 6], guarded[1:6, 7])
    assert verify_chain(**arguments, out=out) is out
    assert fields(out) == fields(verify_chain(**arguments))
    for written in (out.tokens, out.num_accepted, out.status):
        written.fill_(77)
    assert (guarded == 77).all()
    assert all(torch.equal(arguments[name], before[name]) for name in arguments)


def test_no_requests(device):
    assert verify_chain(**chains(0, 3, 10, sampled=False)).tokens.shape == (0, 4)
    assert sample(torch.empty(0, 10)).shape == (0,)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("sampled", [False, True])
def test_target_rows_with_no_possible_token_are_flagged(device, temperature, sampled):
    arguments = chains(4, 2, 9000, sampled=sampled) | {"temperature": temperature}
    healthy = verify_chain(**arguments).tokens[0]
    rows = arguments["target_logits"][:, 0]
    rows[1], rows[2:], rows[3, 8000] = NAN, -INF, NAN
    result = verify_chain(**arguments)
    assert result.status.tolist() == [0] + [Status.BAD_TARGET] * 3
    assert result.tokens.tolist() == [healthy.tolist()] + [[0, -1, -1]] * 3


def test_a_broken_row_matters_only_if_it_is_reached(device):
    logits = repeated([0, 1, 0, 0], 2, 3).clone()
    logits[:, 1] = NAN
    result = verify_chain(logits, torch.tensor([[0, 1], [1, 1]]))
    assert result.status.tolist() == [0, Status.BAD_TARGET]
    assert result.tokens.tolist() == [[1, -1, -1], [1, 0, -1]]


@pytest.mark.parametrize(
    "q", [[0, 0, 1, 0], [NAN, 0, 1, 0], [0, 0, 0, 0], [1, -1, 0, 0], [1, INF, 0, 0]]
)
@pytest.mark.parametrize("p", [[0, 1, 0, 0], [0.5, 0.5, 0, 0]])
def test_a_draft_that_q_cannot_have_drawn_is_ignored(device, p, q):
    probs = torch.tensor(q, dtype=torch.float32).expand(200, 1, 4)
    result = verify_chain(repeated(p, 200, 2), torch.zeros(200, 1).int(), draft_probs=probs)
    assert (result.status == Status.BAD_DRAFT).all() and not result.num_accepted.any()
    assert result.tokens[:, 0].unique().tolist() == [token for token in range(4) if p[token]]


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("wild", [4, -7, 2**32 + 1, -(2**40)])
def test_wild_ids_end_the_chain(device, wild, sampled):
    logits = repeated([0, 1, 0, 0], 4, 3)
    tokens = torch.tensor([[wild, 1], [1, wild], [-1, wild], [1, 1]])
    result = verify_chain(logits, tokens, logits[:, :2] if sampled else None)
    assert result.status.tolist() == [Status.BAD_TOKEN, Status.BAD_TOKEN, 0, 0]
    assert result.tokens.tolist() == [[1, -1, -1], [1, 1, -1], [1, -1, -1], [1, 1, 1]]


@pytest.mark.parametrize("setting", ["temperature", "draft_temperature"])
def test_bad_settings_on_the_device_are_flagged(device, setting):
    logits = repeated(P, 4, 2)
    bad, as_zero = (
        verify_chain(
            *(logits, torch.ones(4, 1).int(), logits[:, :1]),
            **{setting: torch.tensor(values), "seed": 0, "offset": 0},
        )
        for values in ([1, -1, NAN, INF], [1.0, 0, 0, 0])
    )
    assert bad.status.tolist() == [0] + [Status.BAD_SETTING] * 3
    assert torch.equal(bad.tokens, as_zero.tokens)


def test_senseless_cu_rows_are_flagged(device):
    cu_rows = torch.tensor([-2, 0, 2, 2, 6, 4, 6, 2**40])
    result = verify_chain(repeated([0, 1], 6), torch.ones(7, 1).int(), cu_rows=cu_rows)
    good = [False, True, False, False, False, True, False]
    assert result.status.tolist() == [0 if ok else Status.BAD_LAYOUT for ok in good]
    assert result.tokens.tolist() == [[1, 1] if ok else [0, -1] for ok in good]
