"""`Logprobs` describes the row of each emitted token, and changes no token."""

import dataclasses

import numpy as np
import pytest
import torch

from call_kinds import KINDS, mixed_batch, verify
from helpers import (
    CONVENTIONS,
    DTYPES,
    INF,
    NAN,
    TRIALS,
    P,
    chains,
    fields,
    follows,
    misaligned,
    repeated,
    schedule,
)
from logprobs import check_described
from specdec_jit import Logprobs, Status, verify_chain

OF = ["raw", "scaled", "sampled"]
ADDED = ["logprobs", "ranks", "top_ids", "top_logprobs", "entropy"]


@pytest.mark.parametrize("of", OF)
@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: "-".join(map(str, kind)))
def test_every_kind_of_call(device, kind, of):
    for size, dtype, top in zip((9, 1024, 5003), DTYPES, (20, 0, 64), strict=True):
        arguments = mixed_batch(6, size, dtype, kind)
        plain = fields(verify(arguments))
        arguments["logprobs"] = Logprobs(top, of, entropy=top > 0)
        result = verify(arguments)
        check_described(arguments, result)
        assert {k: v for k, v in fields(result).items() if k not in ADDED} == plain


HARD_ROWS = {
    "equal": torch.zeros_like,
    "tied": torch.round,
    "rising": lambda x: x.sort().values,
    "in one stripe": lambda x: x + 30 * (torch.arange(x.shape[-1]) // 1024 == 1),
    "in one lane": lambda x: x + 30 * (torch.arange(x.shape[-1]) % 256 < 8),
    "far apart": lambda x: x * 1000,
    "far below zero": lambda x: x - 500,
    "few possible": lambda x: x.masked_fill(x < x.topk(5).values[..., -1:], -INF),
    "few above the least": lambda x: x.masked_fill(x < x.topk(5).values[..., -1:], -65504),
    "four values": lambda x: torch.randint_like(x, 4),
    "signed zeros": lambda x: x.sign() * 0,
}


@pytest.mark.parametrize("rows", HARD_ROWS)
@pytest.mark.parametrize("top", [1, 33, 64])
def test_hard_rows(device, rows, top):
    for size, convention in zip((70, 4100, 140001), CONVENTIONS, strict=True):
        logits = HARD_ROWS[rows](torch.randn(2, 1, size))
        arguments = {
            "target_logits": logits,
            "draft_tokens": torch.zeros(2, 0).int(),
            "seed": 1,
            "offset": 0,
        }
        arguments |= {"convention": convention, "top_k": torch.tensor([0, 40])}
        arguments["logprobs"] = Logprobs(top, "scaled" if rows == "far apart" else "sampled", True)
        with schedule(warps=top % 7, device=device):
            check_described(arguments, verify(arguments))


def test_scaled_has_the_bits_of_the_flag(device):
    arguments = mixed_batch(12, 3000, torch.bfloat16, ("chain", "sampled", "token", "edits"))
    flag, scaled = (verify(arguments | {"logprobs": own}).logprobs for own in (True, Logprobs(5)))
    assert torch.equal(flag, scaled)


def test_sampled_is_the_law_of_the_tokens(device):
    def listed_law(of):
        logits, drafts = repeated(P, TRIALS, 1), torch.zeros(TRIALS, 0).int()
        result = verify_chain(
            logits, drafts, temperature=0.7, top_p=0.9, seed=0, offset=0, logprobs=Logprobs(4, of)
        )
        assert result.top_ids[0, 0, 0] == 0 and torch.equal(result.ranks, result.tokens + 1)
        return result.tokens, result.top_logprobs[0, 0].exp()

    assert follows(*listed_law("sampled"))
    assert not follows(*listed_law("scaled")) and not follows(*listed_law("raw"))


def test_a_broken_row_or_layout_is_described_as_nan(device):
    logits = torch.randn(5, 9)
    logits[1] = NAN
    result = verify_chain(
        *(logits, torch.full((3, 1), -1)),
        cu_rows=torch.tensor([0, 1, 3, 3]),
        logprobs=Logprobs(2, entropy=True),
    )
    assert result.status.tolist() == [0, Status.BAD_TARGET, Status.BAD_LAYOUT]
    assert result.logprobs[1:, 0].isnan().all() and result.entropy[1:, 0].isnan().all()
    assert result.ranks[1:].eq(0).all() and result.top_ids[1:].eq(-1).all()
    assert result.top_ids[0, 0].tolist() == logits[0].topk(2).indices.tolist()


def test_out_is_overwritten_whole_in_any_layout(device):
    arguments = chains(5, 3, 50) | {"logprobs": Logprobs(np.int64(3), entropy=np.True_)}
    result = verify_chain(**arguments)
    stale = {name: misaligned(getattr(result, name) * 0 + 7, fill=7) for name in ADDED}
    stale["top_ids"] = torch.full((3, 4, 5), 7).int().permute(2, 1, 0)
    out = dataclasses.replace(result, **stale)
    assert fields(verify_chain(**arguments, out=out)) == fields(verify_chain(**arguments))


def test_it_passes_through_torch_compile(device):
    arguments = chains(5, 3, 50)

    def call():
        return verify_chain(**arguments, logprobs=Logprobs(3, "raw", True))

    assert fields(torch.compile(call, fullgraph=True, backend="aot_eager")()) == fields(call())


def test_a_bad_argument_is_named(device):
    for settings, error, message in [
        ({"top": 65}, ValueError, "top must be from 0 to 64"),
        ({"top": -1}, ValueError, "top must be from 0 to 64"),
        ({"top": 2.0}, TypeError, "top must be an int"),
        ({"of": "processed"}, ValueError, "of must be one of"),
    ]:
        with pytest.raises(error, match=message):
            Logprobs(**settings)
    arguments = chains(2, 3, 50)
    flagged, listed = (verify_chain(**arguments, logprobs=own) for own in (True, Logprobs(3)))
    for logprobs, out, error, message in [
        (Logprobs(3), flagged, TypeError, r"out\.ranks must be a tensor"),
        (Logprobs(4), listed, ValueError, r"out\.top_ids must have shape \[2, 4, 4\]"),
        (Logprobs(3, entropy=True), listed, TypeError, r"out\.entropy must be a tensor"),
        (True, listed, ValueError, "out has fields that only logprobs=Logprobs"),
    ]:
        with pytest.raises(error, match=message):
            verify_chain(**arguments, logprobs=logprobs, out=out)
