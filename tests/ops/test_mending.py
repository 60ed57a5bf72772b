"""In a row of logits a NaN is an impossible token, and the tokens at +inf share the probability."""

import pytest
import torch

import oracle
from call_kinds import KINDS, mixed_batch, verify
from edits import on_a_copy
from helpers import DTYPES, INF, NAN, fields, follows, masked, schedule
from logprobs import differing_fields
from specdec_jit import Logprobs, Sampling, Status, propose, sample, verify_chain


def spoiled(logits):
    """In turn, requests have NaNs, infinities, both and neither, in some of their rows."""
    kinds = torch.arange(len(logits)).view(-1, *[1] * (logits.dim() - 1)) % 4
    is_hit = torch.rand(*logits.shape[:-1], 1) < 0.7
    is_likely = logits >= logits.topk(4).values[..., -1:]

    def places():
        share = torch.where(is_likely, 0.4, 1 / logits.shape[-1])
        return is_hit & (torch.rand(logits.shape) < share)

    logits = logits.masked_fill(places() & (kinds % 2 == 0), NAN)
    return logits.masked_fill(places() & ((kinds == 1) | (kinds == 2)), INF)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_call_gives_what_it_gives_for_a_mended_copy(device, kind, dtype):
    size = {torch.float32: 3000, torch.float16: 2051, torch.bfloat16: 9216}[dtype]
    arguments = mixed_batch(12, size, dtype, kind)
    arguments["target_logits"] = spoiled(arguments["target_logits"])
    arguments["logprobs"] = Logprobs(3, "sampled") if KINDS.index(kind) % 2 else True
    copy = on_a_copy(arguments) if kind[3] == "edits" else dict(arguments)
    rows = copy["target_logits"]
    if "token_bitmask" in copy:
        rows = masked(rows, copy["token_bitmask"])
    wanted = verify(copy | {"target_logits": oracle.mended(rows)})

    path = torch.arange(rows.shape[1]).expand(12, -1) if wanted.nodes is None else wanted.nodes
    has_nan = rows.isnan().any(-1).gather(1, path.clamp(min=0).long()) & (wanted.tokens >= 0)
    expected = fields(wanted) | {"status": (wanted.status | has_nan.any(1)).tolist()}
    for shape in [(0, 0, 0), (1, 3, 1), (4, 2, 3)]:
        with schedule(*shape, device=device):
            assert not differing_fields(fields(verify(arguments)), expected), shape


@pytest.mark.parametrize("size", [50, 151936])
def test_the_right_values(device, size):
    logits = torch.zeros(3, 1, size, dtype=torch.float16)
    logits[:, :, 5], logits[0, 0, 40], logits[1, 0, 9], logits[2, 0, [3, 40]] = 30, INF, NAN, INF
    result = verify_chain(logits, torch.zeros(3, 0).int(), temperature=0, logprobs=True)
    assert result.tokens.flatten().tolist() == [40, 5, 3]
    assert result.status.tolist() == [0, Status.BAD_TARGET, 0]
    assert result.logprobs.exp().flatten().tolist() == pytest.approx([1, 1, 0.5])


def test_infinite_logits_are_equally_likely(device):
    tokens = sample(torch.tensor([9, INF, NAN, INF, INF]).expand(3000, -1), temperature=0.7)
    assert follows(tokens, [0, 1, 0, 1, 1]) and not follows(tokens, [0, 2, 0, 1, 1])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [2051, 151936])
def test_proposals_are_those_of_a_mended_copy(device, dtype, size):
    logits = spoiled(torch.randn(16, size).to(dtype))
    sampling = Sampling(torch.arange(16) % 3 * 0.6, top_p=0.9, seed=torch.arange(16), offset=0)
    (tokens, q), (wanted, wanted_q) = (
        propose(rows, 0, sampling=sampling, keep=20) for rows in (logits, oracle.mended(logits))
    )
    assert torch.equal(tokens, wanted) and tokens.min() >= 0
    assert torch.equal(q.ids, wanted_q.ids) and torch.equal(q.probs, wanted_q.probs)
