"""Top-k, top-p and min-p keep exactly the right tokens."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oracle
import real_logits
from helpers import DTYPES, INF, NAN, TRIALS, P, follows, is_kept, repeated
from specdec_jit import Status, sample, verify_chain


def assert_cut(row, narrow, wide, **settings):
    """Check the last token that surely stays and the first that surely goes, given rounding."""
    last = row.float().masked_fill(~narrow, INF).argmin()
    first_out = row.float().masked_fill(wide, -INF).argmax()
    stay = is_kept(row, torch.stack([last, first_out]), **settings)
    assert stay.tolist() == [True, bool(wide[first_out])]


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"top_p": 0.7}, [0, 1]),
        ({"top_p": 1e-9}, [0]),
        ({"top_p": 0}, [0]),
        ({"top_k": 4}, [0, 1, 2, 3]),
        ({"top_k": 2**40}, [0, 1, 2, 3]),
        ({"top_k": 0}, [0, 1, 2, 3]),
        ({"top_k": -1}, [0, 1, 2, 3]),
        ({"top_k": 1}, [0]),
        ({"top_k": 2, "top_p": 0.6}, [0]),
        ({"min_p": 0.2}, [0, 1, 2]),
        ({"min_p": 1}, [0]),
    ],
)
def test_edges(device, settings, kept):
    assert sample(repeated(P, 2000), seed=0, offset=0, **settings).unique().tolist() == kept
    assert is_kept(repeated(P), torch.arange(4), **settings).nonzero().flatten().tolist() == kept


@pytest.mark.parametrize("settings", [{"top_k": 2}, {"top_p": 0.6}, {"top_k": 2, "top_p": 0.65}])
def test_ties_at_the_cut_all_stay(device, settings):
    logits = torch.tensor([1, 0.0, -0.0, -1]).expand(2000, 4)
    assert sample(logits, seed=0, offset=0, **settings).unique().tolist() == [0, 1, 2]


ROWS = {
    "normal": lambda size: torch.randn(size) * 2,
    "far below zero": lambda size: torch.randn(size) * 3 - 100,
    "almost flat": lambda size: torch.randn(size) * 1e-3,
    "tied": lambda size: torch.randn(size).round(),
    "equal": lambda size: torch.full((size,), 3.0),
    "sorted": lambda size: torch.linspace(8, -8, size),
    "sparse": lambda size: torch.randn(size).masked_fill(torch.arange(size) % 997 > 0, -INF),
}


@pytest.mark.parametrize("kind", ROWS)
@pytest.mark.parametrize("dtype", DTYPES)
@given(
    size=st.sampled_from([2, 33, 1000, 4099, 32000, 140000]),
    top_k=st.sampled_from([0, 0, 1, 7, 50, 300, 20000]),
    top_p=st.sampled_from([1.0, 1.0, 0.0513, 0.5017, 0.9013, 0.9991]),
    min_p=st.sampled_from([0.0, 0.0, 0.0, 0.01, 0.4]),
)
def test_the_cut_is_the_oracles(device, kind, dtype, size, top_k, top_p, min_p):
    row = ROWS[kind](size).to(dtype)
    settings = {"temperature": 0.9, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    # Only what is clear of rounding is checked.
    narrow, wide = (
        oracle.law(row, 0.9, top_k, top_p * f if top_p < 1 else 1, min_p / f) > 0
        for f in (1 - 2e-6, 1 + 2e-6)
    )
    assert_cut(row, narrow, wide, **settings)
    assert wide[sample(row.expand(3, -1), **settings).long()].all()


@pytest.mark.parametrize(
    "settings", [{"top_k": 40}, {"top_p": 0.3}, {"min_p": 0.1}, {"top_k": 200, "top_p": 0.5}]
)
def test_the_law_on_a_wide_row(device, settings):
    row = torch.randn(2100).bfloat16()
    tokens = sample(
        row.expand(TRIALS if device.type == "cuda" else 10000, -1), seed=1, offset=0, **settings
    )
    assert follows(tokens, oracle.law(row, **settings))
    assert not follows(tokens, (oracle.law(row, **settings) > 0).double())


@given(
    size=st.sampled_from([2, 300, 3000]),
    spread=st.sampled_from([1e-30, 1.0, 1e6, 1e30]),
    shift=st.sampled_from([0.0, 1e4, -1e9, -2e38]),
    temperature=st.sampled_from([1e-30, 1.0, 1e6, 1e30]),
    top_k=st.sampled_from([0, 2, 50]),
    top_p=st.sampled_from([1.0, 0.0, 0.31, 0.93]),
)
def test_extreme_logits_and_temperatures(device, size, spread, shift, temperature, top_k, top_p):
    row = torch.randn(size) * spread + shift
    row[1::3] = torch.finfo(row.dtype).min
    tokens = sample(row.expand(24, -1), temperature=temperature, top_k=top_k, top_p=top_p).long()
    assert (tokens >= 0).all()
    assert (oracle.law(row, temperature, top_k, top_p + 1e-4)[tokens] > 0).all()


# Where a row's likely tokens lie decides how much a survey can tell about them.
HEADS = {
    "apart": lambda: torch.arange(12) % 6 * 1024 + torch.arange(12) * 8,
    "in one stripe": lambda: torch.arange(12) * 8,
    "in one lane": lambda: torch.arange(12) // 8 * 256 + torch.arange(12) % 8,
    "anywhere": lambda: torch.randperm(6000)[:12],
}


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize(
    "settings",
    [{"top_p": 0.85}, {"top_p": 0.3}, {"top_k": 7}, {"top_k": 9, "top_p": 0.6}, {"min_p": 0.5}],
)
def test_the_law_wherever_the_likely_tokens_lie(device, head, settings):
    row = torch.randn(6000)
    row[HEADS[head]()] = 11 - (torch.arange(12) // 2).float()[torch.randperm(12)] * 0.3
    row[row == 11] += torch.tensor([0, 0.6])
    tokens = sample(
        row.expand(TRIALS if device.type == "cuda" else 1500, -1), seed=2, offset=0, **settings
    )
    assert follows(tokens, oracle.law(row, **settings))
    assert not follows(tokens, (oracle.law(row, **settings) > 0).double())
    edge, law = row.topk(13).indices, oracle.law(row, **settings)
    assert is_kept(row, edge, **settings).tolist() == (law[edge] > 0).tolist()


@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 50},
        {"top_p": 0.9},
        {"top_p": 0.99},
        {"min_p": 0.05},
        {"top_k": 40, "top_p": 0.8, "min_p": 0.02},
    ],
)
def test_transformers_keeps_the_same_tokens_of_real_logits(device, settings):
    transformers = pytest.importorskip("transformers")
    warpers = {
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }

    def kept(row, nudge):
        scores = row.double()[None] / 0.8
        for name, value in settings.items():
            scores = warpers[name](value + nudge if name == "top_p" else value)(None, scores)
        return row >= row[scores[0] > -INF].min()

    for row in real_logits.load()["target_logits"].flatten(0, 1).to(device):
        assert_cut(row, kept(row, -1e-6), kept(row, 1e-6), temperature=0.8, **settings)


@pytest.mark.parametrize("name", ["top_p", "min_p"])
def test_bad_filters_on_the_device_are_flagged(device, name):
    values = {name: torch.tensor([0.5, -0.1, 1.1, NAN])}
    result = verify_chain(repeated(P, 4, 1), torch.zeros(4, 0).int(), **values)
    assert result.status.tolist() == [0] + [Status.BAD_SETTING] * 3
