"""Each convention keeps the tokens that its engine keeps."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oracle
from helpers import (
    CONVENTIONS,
    DRAFTINGS,
    DTYPES,
    INF,
    TRIALS,
    draw_siblings,
    follows,
    is_kept,
    repeated,
)
from specdec_jit import Sampling, sample, verify_chain, verify_tree
from toy import Toy

EVEN, FALLING, TIED = [0.25] * 4, [0.4, 0.3, 0.2, 0.1], [0.1, 0.2, 0.3, 0.2, 0.2]


# The tokens that stay under transformers', vLLM's and SGLang's convention.
@pytest.mark.parametrize(
    ("law", "settings", "kept"),
    [
        (FALLING, {"top_k": 2, "top_p": 0.5}, ([0], [0], [0, 1])),
        (FALLING, {"min_p": 0.6, "top_p": 0.5}, ([0, 1], [0], [0, 1])),
        (TIED, {"top_k": 2}, ([1, 2, 3, 4], [1, 2], [1, 2, 3, 4])),
        (TIED, {"top_p": 0.6}, ([1, 2, 3, 4], [1, 2, 3], [1, 2, 3, 4])),
        (TIED, {"top_k": 3, "top_p": 0.7}, ([1, 2, 3, 4], [1, 2], [1, 2, 3, 4])),
        (TIED, {"min_p": 0.5}, ([1, 2, 3, 4],) * 3),
        (EVEN, {"top_k": 1}, ([0, 1, 2, 3], [0], [0, 1, 2, 3])),
        (EVEN, {"top_p": 0.5}, ([0, 1, 2, 3], [0, 1], [0, 1, 2, 3])),
        (EVEN, {"top_p": 0.0}, ([0, 1, 2, 3], [0], [0, 1, 2, 3])),
        (EVEN, {"min_p": 1.0, "top_p": 0.6}, ([0, 1, 2, 3], [0, 1, 2], [0, 1, 2, 3])),
    ],
)
def test_worked_examples(device, law, settings, kept):
    for convention, wanted in zip(CONVENTIONS, kept, strict=True):
        own = settings | {"convention": convention}
        assert sample(repeated(law, 999), sampling=Sampling(**own)).unique().tolist() == wanted
        stays = is_kept(repeated(law), torch.arange(len(law)), **own)
        assert stays.nonzero().flatten().tolist() == wanted
        assert oracle.law(repeated(law), **own).nonzero().flatten().tolist() == wanted


def headed(size):
    """Like a model's row in bfloat16: a few likely tokens, some of them tied."""
    head = torch.randperm(size)[:24]
    return torch.randn(size).index_copy(0, head, 14 - torch.randint(9, head.shape) / 2)


ROWS = {
    "normal": lambda size: torch.randn(size) * 2,
    "tied": lambda size: torch.randn(size).round(),
    "tied far below zero": lambda size: (torch.randn(size) * 2).round() - 90,
    "equal": lambda size: torch.full((size,), 3.0),
    "four values": lambda size: torch.randint(4, (size,)).float(),
    "sparse": lambda size: torch.zeros(size).masked_fill(torch.arange(size) % 499 > 0, -INF),
    "headed": headed,
}


def bounds(row, top_p, min_p, **settings):
    """The tokens that surely stay and those that may, given the rounding of the settings."""
    return [
        oracle.law(row, top_p=top_p * f if top_p < 1 else 1, min_p=min_p, **settings) > 0
        for f in (1 - 2e-6, 1 + 2e-6)
    ]


@pytest.mark.parametrize("convention", CONVENTIONS[1:])
@pytest.mark.parametrize("kind", ROWS)
@given(
    dtype=st.sampled_from(DTYPES),
    size=st.sampled_from([2, 33, 1000, 4099, 32000, 140000]),
    top_k=st.sampled_from([0, 0, 1, 7, 50, 300, 20000]),
    top_p=st.sampled_from([1.0, 0.0513, 0.5017, 0.9013, 0.9991]),
    min_p=st.sampled_from([0.0, 0.0, 0.01, 0.4]),
)
def test_the_cut_is_the_oracles(device, convention, kind, dtype, size, top_k, top_p, min_p):
    row = ROWS[kind](size).to(dtype)
    settings = {"temperature": 0.9, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    settings["convention"] = convention
    narrow, wide = bounds(row, **settings)
    order = row.float().sort(descending=True, stable=True).indices
    edge = order[torch.stack([narrow.sum() - 1, wide.sum().clamp(max=size - 1)])]
    assert is_kept(row, edge, **settings).tolist() == [True, bool(wide[edge[1]])]
    assert wide[sample(row.expand(4, -1), sampling=Sampling(**settings)).long()].all()


@pytest.mark.parametrize("spread", [1, 8, 500], ids=["in one lane", "in one stripe", "apart"])
@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 6},
        {"top_p": 0.15},
        {"top_p": 0.7},
        {"top_k": 10, "top_p": 0.8},
        {"min_p": 0.5, "top_p": 0.7},
    ],
    ids=str,
)
def test_the_law_wherever_the_tied_tokens_lie(device, spread, settings):
    row = torch.randn(6000)
    row[torch.randperm(12) * spread] = 12 - torch.arange(12) // 4 * 0.5
    trials = TRIALS if device.type == "cuda" else 1500
    tokens = sample(row.expand(trials, -1), sampling=Sampling(**settings, convention="vllm"))
    assert follows(tokens, oracle.law(row, **settings, convention="vllm"))
    assert not follows(tokens, oracle.law(row, **settings))


PARENTS = [-1, 0, 0, 1, 1, 2]


@pytest.mark.parametrize("convention", CONVENTIONS[1:])
@pytest.mark.parametrize(
    ("shape", "drafting", "rule"),
    [
        ("chain", None, "token"),
        ("tree", None, "token"),
        *(("chain", "with_replacement", rule) for rule in ("token", "block")),
        *(("tree", drafting, rule) for drafting in DRAFTINGS for rule in ("token", "block")),
    ],
)
def test_the_text_follows_the_engines_law(device, convention, shape, drafting, rule):
    toy, start = Toy(size=5, length=3), torch.zeros(TRIALS // 4, dtype=torch.int64)
    toy.target = toy.target.round()
    toy.target[0] = torch.tensor([0.0, 1, 0, 0.5, 0])
    settings = {"top_k": 3, "top_p": 0.8, "min_p": 0.2, "convention": convention}
    settings |= {"top_k": 2, "top_p": 0.6} if convention == "sglang" else {}
    options = {"rule": rule, "sampling": Sampling(**settings, seed=1, offset=0)}
    if shape == "chain":
        tokens, prefixes = toy.draft_chains(start, 2, 1.0)
        draft = toy.draft[prefixes[:, :-1]] if drafting else None
        result = verify_chain(toy.target[prefixes], tokens, draft, **options)
    else:
        tokens, prefixes = toy.draft_trees(
            start, PARENTS, lambda q, count, _: draw_siblings(q, count, drafting)
        )
        tree = tokens, torch.tensor(PARENTS), toy.draft[prefixes] if drafting else None
        result = verify_tree(toy.target[prefixes], *tree, drafting=drafting, **options)
    assert not result.status.any()
    assert follows(toy.complete(result.tokens, **settings), toy.joint_law(**settings))
    wrong = settings | {"convention": "transformers"}
    assert not follows(toy.complete(result.tokens, **wrong), toy.joint_law(**wrong))


def test_typical_acceptance_sees_the_engines_cut(device):
    drafts = torch.arange(5)[:, None]
    for convention, accepted in (("vllm", [0, 1, 1, 0, 0]), ("sglang", [0, 1, 1, 1, 1])):
        sampling = Sampling(top_k=2, convention=convention)
        result = verify_chain(repeated(TIED, 5, 2), drafts, rule="typical", sampling=sampling)
        assert result.num_accepted.tolist() == accepted


def kept_by_us(rows, **settings):
    """Every token of every row is asked about."""
    return torch.stack([is_kept(row, torch.arange(len(row)), **settings) for row in rows])


FILTERS = [
    {"temperature": 0.7, "top_k": k, "top_p": p, "min_p": m}
    for k, p, m in [(20, 1, 0), (0, 0.8013, 0), (20, 0.9013, 0), (9, 0.6013, 0.2), (0, 0.7013, 0.3)]
]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["headed", "tied", "normal"])
@pytest.mark.parametrize("settings", FILTERS, ids=str)
def test_sglangs_kernels_keep_the_same_tokens(cuda, kind, settings):
    """vLLM's are compared in plugins/vllm_engine/test_filter_kernels.py."""
    kernels = pytest.importorskip("flashinfer.sampling")  # those that SGLang calls
    rows = torch.stack([ROWS[kind](9000) for _ in range(48)]).bfloat16()
    probs = (rows.float() / settings["temperature"]).softmax(-1)
    if settings["top_p"] < 1:
        probs = kernels.top_p_renorm_probs(probs, settings["top_p"])
    if settings["top_k"]:
        probs = kernels.top_k_renorm_probs(probs, settings["top_k"])
    theirs = (probs > 0) & (probs >= probs.amax(-1, True) * settings["min_p"])
    assert torch.equal(kept_by_us(rows, **settings, convention="sglang"), theirs)
    assert not torch.equal(kept_by_us(rows, **settings, convention="vllm"), theirs)
