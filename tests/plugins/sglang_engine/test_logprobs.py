"""The plugin's log-probabilities, against those that SGLang's own code gives the same tokens."""

import dataclasses
from unittest import mock

import pytest
import torch
from sglang.srt.environ import envs
from sglang.srt.managers.scheduler_components import batch_result_processor
from sglang.srt.sampling import verify_accept
from test_accepts import KINDS, made, random_requests
from test_later_releases import later  # noqa: F401
from test_startup import start

from helpers import pack
from specdec_jit._plugins.sglang import accepts
from specdec_jit._plugins.sglang.port import Scoring

DENSE = "sampled chain", "dspark"
COUNT = 24
TOPS = {"none": [0], "equal": [5], "some": [0, 64, 0], "unequal": [3, 0, 1, 20]}


def requests(with_bias=False):
    """SGLang itself sets a greedy request's temperature to 1."""
    drawn = random_requests(COUNT, with_bias)
    return [own | {"temperature": 1.0} if own.get("top_k") == 1 else own for own in drawn]


def reported(step):
    """For each emitted token: its value, and the values and ids that its request lists."""
    output, batch = step.output, step.batch
    values, ids = batch_result_processor._top_logprobs_to_lists(
        output.next_token_top_logprobs_val, output.next_token_top_logprobs_idx
    )
    own, width = output.next_token_logprobs.tolist(), step.accept.width
    assert output.next_token_logprobs.shape == (len(batch.reqs), width)
    return [
        (own[n][depth], *(x[n * width + depth] if top else [] for x in (values, ids)))
        for n, top in enumerate(batch.top_logprobs_nums)
        for depth in range(step.accept.accept_lens[n])
    ]


def is_ours_and_equals_sglangs(plugin, make, tops, chosen_ids=None, **more):
    """Assert that the values are SGLang's, and return whether the plugin has computed them."""
    tops = tops * (len(make().tokens) // len(tops))
    step, stock = (make().ask_for_logprobs(tops, chosen_ids) for _ in range(2))
    step.run(**more)
    compute = mock.Mock(wraps=verify_accept.compute_spec_logprobs)
    with mock.patch.object(verify_accept, "compute_spec_logprobs", compute):
        assert step.commit() is step.accept and step.batch.return_logprob
    with mock.patch.object(plugin, "is_active", False):
        stock.run_stages()
        stock.accept = step.accept
        stock.commit()

    for (value, values, ids), theirs in zip(reported(step), reported(stock), strict=True):
        assert [value, *values] == pytest.approx([theirs[0], *theirs[1]], rel=1e-5, abs=1e-4)
        possible = sum(own > -1e38 for own in values)
        assert {*ids[:possible]} == {*theirs[2][:possible]}
        assert len({*ids}) == len(theirs[2]) and all(0 <= own < step.info.vocab_size for own in ids)
    if step.info.penalties is not None:
        counts = (own.info.penalties.pool.live_tables().counts for own in (step, stock))
        assert torch.equal(*counts)
    return not compute.called


@pytest.mark.parametrize("tops", TOPS)
@pytest.mark.parametrize("kind", KINDS)
def test_they_equal_sglangs_under_penalties_filters_and_a_grammar(kind, tops, plugin, server):
    make, *_ = made(kind, server, requests(), mask=pack(torch.rand(COUNT, 5, 3000) < 0.8))
    assert is_ours_and_equals_sglangs(plugin, make, TOPS[tops]) == (kind not in DENSE)


@pytest.mark.parametrize("is_unscaled", [False, True])
@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize("kind", ["tree", "selector"])
def test_they_follow_biases_and_the_switch_for_unscaled_ones(
    kind, with_bias, is_unscaled, plugin, server
):
    make, *_ = made(kind, server, requests(with_bias))
    with envs.SGLANG_RETURN_ORIGINAL_LOGPROB.override(is_unscaled):
        assert is_ours_and_equals_sglangs(plugin, make, [4])


def test_a_list_goes_on_with_real_ids_where_a_grammar_allows_too_few(plugin, server):
    allowed = torch.rand(COUNT, 5, 3000) < torch.linspace(0.5, 0, 3000) * (torch.arange(3000) < 12)
    allowed[..., 3] = True
    make, *_ = made("chain", server, [{}] * COUNT, mask=pack(allowed))
    assert is_ours_and_equals_sglangs(plugin, make, [8])


@pytest.mark.parametrize("depths", [3, 7])
def test_a_tree_has_a_column_for_each_depth(depths, plugin, server, monkeypatch):
    monkeypatch.setattr("test_accepts.random_parents", lambda _: torch.tensor([-1, 0, 0, 1, 2]))
    whole, *_ = made("tree", server, [{}] * COUNT)

    def make():
        step = whole()
        step.drafts.max_tree_depth = depths
        return step

    assert is_ours_and_equals_sglangs(plugin, make, [2, 3])


def test_a_planned_length_keeps_them_with_their_tokens(plugin, server):
    make, *_ = made("selector", server, [{}] * COUNT)
    assert is_ours_and_equals_sglangs(plugin, make, [2], cutoff=torch.arange(COUNT).int() % 6)


@pytest.mark.parametrize(
    "cause", ["chosen ids", "long list", "deterministic", "scaled greedy", "graph", "release"]
)
def test_what_the_plugin_cannot_describe_is_sglangs(cause, plugin, server, hopper, request):
    own = {"top_k": 1, "temperature": 0.5} if cause == "scaled greedy" else {}
    make, *_ = made("chain", server, [own, *requests()[1:]])
    if cause == "deterministic":
        server(enable_deterministic_inference=True)
        plugin.scoring = Scoring()
    if cause == "release":
        request.getfixturevalue("later")
        start(hopper)
        assert plugin.is_active
    tops, chosen = [65 if cause == "long list" else 2], [7] if cause == "chosen ids" else None
    with mock.patch.object(accepts, "is_captured", lambda _: cause == "graph"):
        assert not is_ours_and_equals_sglangs(plugin, make, tops, chosen)


def test_an_all_greedy_batch_ignores_its_temperatures(plugin, server):
    make, *_ = made("chain", server, [{"top_k": 1, "temperature": 0.5}] * COUNT)
    assert is_ours_and_equals_sglangs(plugin, make, [2])


def test_an_accept_that_prepares_a_graph_does_not_describe_the_step(plugin, server):
    """The step's own tokens then come from a replay, which reaches no hook."""
    whole, *_ = made("chain", server, [{}] * COUNT)

    def make():
        step = whole()
        step.info = dataclasses.replace(step.info)
        return step

    assert not is_ours_and_equals_sglangs(plugin, make, [2])
