"""Random configurations, on any layout and schedule, against plain CPU calls and the oracle."""

import contextlib
import random
import warnings

import pytest
import scipy.stats
import torch

import oracle
from configurations import Guards, configuration
from helpers import INF, fields, masked, schedule, setting_of
from logprobs import differing_fields, expected_at
from specdec_jit import Status

SHARE = 400
SHARES = [("cpu", 0), *(pytest.param("cuda", n, marks=pytest.mark.gpu) for n in range(25))]


@pytest.mark.parametrize(("device", "share"), SHARES)
def test_random_configurations(device, share):
    ranks, wrong_ranks, rounded = [], [], []
    for seed in range(share * SHARE, (share + 1) * SHARE):
        c = configuration(seed)
        with any_schedule(device, seed), Guards(seed) as guards:
            result = c.call(device, scramble=True)
        assert guards.are_intact(), seed
        if c.op == "softmax":
            check_softmax(c, result.cpu())
            continue
        got = by_request(result)
        if differing := disagreements(c, got):
            rounded.append(seed)
            assert rounding_explains(c, got, differing), (seed, c.op, differing)
        if c.op == "draw_children":
            continue
        for request, own in enumerate(got):
            check_request(c, request, own)
            if is_fair_draw(c, request, own):
                ranks.append(rank_of(own["tokens"][0], law_of(c, request, 0)))
                wrong_ranks.append(rank_of(own["tokens"][0], law_of(c, request, 0, heat=2)))
    assert len(rounded) <= 2, rounded
    if rounded:
        warnings.warn(f"rounding decided in configurations {rounded}", stacklevel=1)
    assert scipy.stats.kstest(ranks, "uniform").pvalue > 1e-5
    assert scipy.stats.kstest(wrong_ranks, "uniform").pvalue < 1e-5


def any_schedule(device, seed):
    rng = random.Random(seed)
    shape = rng.choice([1, 2, 4, 8, 16]), rng.randint(1, 31), rng.choice([0, 1, 2, 9])
    return schedule(*shape, rng.choice([0, 0, 1]), device) if seed % 2 else contextlib.nullcontext()


def by_request(result):
    if torch.is_tensor(result):
        return [{"tokens": row.flatten().tolist()} for row in result.cpu()]
    lists = fields(result)
    return [dict(zip(lists, own, strict=True)) for own in zip(*lists.values(), strict=True)]


def disagreements(c, got, **changes):
    wanted = by_request(c.call("cpu", scramble=False, **changes))
    pairs = enumerate(zip(got, wanted, strict=True))
    return {n for n, (a, b) in pairs if a.keys() != b.keys() or differing_fields(a, b)}


def rounding_explains(c, got, differing):
    """Whether the CPU agrees on each such request once a setting moves in its fifth digit."""
    for name in {"temperature", "top_p", "min_p"} & c.arguments.keys():
        for factor in (1 - 1e-5, 1 + 1e-5):
            value = torch.as_tensor(c.arguments[name], dtype=torch.float32)
            nudged = value * factor if name == "temperature" else value**factor
            differing = differing & disagreements(c, got, **{name: nudged})
    return not differing


def row_of(c, request, node, is_raw=False):
    return oracle.mended(stored_row(c, request, node, is_raw))


def stored_row(c, request, node, is_raw=False):
    def pick(tensor):
        return tensor[request] if c.op == "sample" else tensor[request, node]

    arguments = c.arguments if is_raw else c.unedited
    row = pick(arguments["logits" if c.op == "sample" else "target_logits"]).double()
    if (mask := c.arguments.get("token_bitmask")) is not None:
        row = masked(row, pick(mask))
    return row


def law_of(c, request, node, heat=1, slack=0.0):
    top_p, min_p = (
        setting_of(c.arguments, request, "top_p", 1),
        setting_of(c.arguments, request, "min_p", 0),
    )
    return oracle.law(
        row_of(c, request, node),
        setting_of(c.arguments, request, "temperature", 1) * heat,
        setting_of(c.arguments, request, "top_k", 0),
        top_p + slack,
        min_p * (1 - slack),
        c.arguments.get("convention", "transformers"),
    )


def check_request(c, request, own):
    """The path is one of the tree's, and each token is one that its row allows."""
    where, tokens = (c.seed, request), [token for token in own["tokens"] if token != -1]
    assert tokens == own["tokens"][: len(tokens)], where
    assert all(0 <= token < len(row_of(c, request, 0)) for token in tokens), where
    path = own.get("nodes", range(len(own["tokens"])))
    if c.op != "sample":
        accepted = own["num_accepted"]
        assert len(tokens) == own.get("num_emitted", accepted + 1), where
        assert len(tokens) <= setting_of(c.arguments, request, "max_tokens", INF), where
        for depth in range(accepted):
            if c.op == "verify_tree":
                assert c.arguments["parents"][request, path[depth + 1]] == path[depth], where
                assert c.arguments["tokens"][request, path[depth + 1]] == tokens[depth], where
            else:
                assert c.arguments["draft_tokens"][request, depth] == tokens[depth], where
    status = own.get("status", 0)
    assert c.tainted[request] or status in (0, Status.BAD_TARGET), where
    if c.op != "sample":
        rows = [stored_row(c, request, node) for node in path[: len(tokens)]]
        is_broken = any(row.isnan().any() or row.max() == -INF for row in rows)
        assert bool(status & Status.BAD_TARGET) == is_broken, where
    if status & Status.BAD_SETTING or (c.op == "sample" and c.tainted[request]):
        return
    for depth, token in enumerate(tokens):
        row = row_of(c, request, path[depth])
        if not row.max().isfinite():
            assert tokens[depth:] == [0] and (c.op == "sample" or status & Status.BAD_TARGET), where
            return
        assert law_of(c, request, path[depth], slack=1e-5)[token] > 0, where
        if "ranks" in own:
            check_description(c, request, own, depth, path[depth])
        elif "logprobs" in own:
            exact = (row / (setting_of(c.arguments, request, "temperature", 1) or 1)).log_softmax(
                0
            )[token]
            assert own["logprobs"][depth] == pytest.approx(exact.item(), abs=1e-4, rel=1e-5), where


def check_description(c, request, own, depth, node):
    """The oracle's cut of top-p may differ by rounding, so that is only compared with the CPU's."""
    of = c.arguments["logprobs"].of
    if of != "sampled" or "top_p" not in c.arguments:
        row = row_of(c, request, node, is_raw=of == "raw")
        expected = expected_at(row, own["tokens"][depth], c.arguments, request)
        got = {name: own[name][depth] for name in own.keys() & expected.keys()}
        assert not differing_fields(got, expected), (c.seed, request)


def is_fair_draw(c, request, own):
    return (
        not c.tainted[request]
        and c.arguments.get("rule") != "typical"
        and own["tokens"][0] != -1
        and bool(row_of(c, request, 0).max().isfinite())
    )


def rank_of(token, law):
    """The mass of likelier tokens and a random part of its peers': uniform if it follows `law`."""
    return (law[law > law[token]].sum() + torch.rand(()) * law[law == law[token]].sum()).item()


def check_softmax(c, result):
    for request, (row, own) in enumerate(zip(c.arguments["logits"], result, strict=True)):
        temperature = setting_of(c.arguments, request, "temperature", 1)
        if row.max().isfinite() and 0 <= temperature < INF:
            rounding = max(torch.finfo(own.dtype).eps, 2e-5)
            wanted = oracle.law(row, temperature)
            assert torch.allclose(own.double(), wanted, rtol=rounding, atol=1e-7), c.seed
        else:
            assert own.isnan().all(), c.seed
