"""The real SGLang is altered as a later release might be. No alteration may give a wrong token."""

import dataclasses
import inspect
from types import SimpleNamespace as Fields
from unittest import mock

import msgspec
import pytest
import sglang
import torch
from sglang.srt.sampling import penalties, sampling_batch_info, sampling_params
from sglang.srt.speculative import eagle_utils
from steps import BLOCKS, TREES, WITH_Q
from test_accepts import made
from test_startup import start

from specdec_jit._plugins.sglang import trial
from specdec_jit._plugins.sglang.port import SGLANG, Release, names
from specdec_jit.compat import sglang as adapters


def renormalised(probs, is_kept):
    return torch.nn.functional.normalize(probs * is_kept, 1, -1)


def likelier_mass(probs):
    ordered, order = probs.sort(descending=True)
    return (ordered.cumsum(-1) - ordered).gather(-1, order.argsort())


def greedy(predicts, accept_index, accept_token_num, **given):
    adapters.verify_tree_greedy(predicts, accept_index, accept_token_num, *given.values())
    return predicts, accept_index, accept_token_num


# Without a GPU, these stand in for the kernels that SGLang's EAGLE path calls.
KERNELS = {
    "sampling_argmax": lambda logits: logits.argmax(-1),
    "sampling_softmax": lambda logits, temperatures, rows_per_request: (
        logits / temperatures.repeat_interleave(rows_per_request, 0)
    ).softmax(-1),
    "top_k_renorm_prob": lambda p, k: renormalised(p, p.argsort(-1, True).argsort() < k[:, None]),
    "top_p_renorm_prob": lambda p, top: renormalised(p, likelier_mass(p) < top[:, None]),
    "min_p_renorm_prob": lambda p, least: renormalised(p, p >= least[:, None] * p.amax(-1, True)),
    "verify_tree_greedy_func": greedy,
    "tree_speculative_sampling_target_only": adapters.tree_speculative_sampling_target_only,
    "_verify_coins": lambda candidates, **_: (
        torch.rand(candidates.shape),
        torch.rand(len(candidates)),
    ),
    "multi_cta_verify_sampling": Fields(applies=lambda _: False),
}


@pytest.fixture
def later(server, monkeypatch):
    monkeypatch.setattr(sglang, "__version__", "9.0.0")
    for name, kernel in {} if torch.cuda.is_available() else KERNELS.items():
        monkeypatch.setattr(eagle_utils, name, kernel)


@pytest.fixture
def reread(plugin, monkeypatch):
    """A function after which the plugin has checked SGLang anew."""
    return lambda: monkeypatch.setattr(plugin, "release", Release())


def test_a_tested_release_needs_no_trial(plugin, server, hopper, monkeypatch):
    assert SGLANG.tested[sglang.__version__] == SGLANG.fingerprint()
    monkeypatch.delattr(trial, "compare")
    start(hopper)
    assert plugin.is_active


@pytest.mark.parametrize(
    ("kind", "is_block"),
    [
        *(pytest.param(k, False, marks=[] if k in TREES[:2] else pytest.mark.gpu) for k in TREES),
        *(pytest.param(kind, False, marks=pytest.mark.gpu) for kind in ("dflash", "dspark")),
        *(pytest.param(kind, True, marks=pytest.mark.gpu) for kind in WITH_Q),
    ],
)
def test_the_same_rules_pass_the_trial(kind, is_block, later, plugin, server, hopper, messages):
    server(
        speculative_use_rejection_sampling=kind == "sampled chain",
        speculative_use_block_verification=is_block,
    )
    state = torch.get_rng_state()
    start(hopper, kind)
    assert plugin.is_active, messages()
    assert torch.equal(torch.get_rng_state(), state) and not plugin.faults.tensor.any()


def wrapped(owner, name, change):
    original = getattr(owner, name)
    return owner, name, lambda *args, **keywords: change(original, *args, **keywords)


def scaled(record, name, factor):
    values = getattr(record, name)
    return record if values is None else record._replace(**{name: values * factor})


CHANGED_RULES = {
    "presence_penalty": lambda: wrapped(
        penalties.PenaltyRows, "_params", lambda f, *args: scaled(f(*args), "presence", 1.2)
    ),
    "greedy tokens": lambda: wrapped(
        eagle_utils, "sampling_argmax", lambda f, x: x.shape[1] - 1 - f(x.flip(1))
    ),
    "min_p": lambda: wrapped(eagle_utils, "min_p_renorm_prob", lambda f, p, x: f(p, x * 0.8)),
    "top_p": lambda: wrapped(eagle_utils, "top_p_renorm_prob", lambda f, p, x: f(p, x**1.5)),
}


@pytest.mark.parametrize("reason", CHANGED_RULES)
def test_a_changed_rule_is_found_under_the_same_names(
    reason, later, plugin, hopper, messages, monkeypatch
):
    monkeypatch.setattr(sglang, "__version__", next(iter(SGLANG.tested)))
    monkeypatch.setattr(eagle_utils, "_fused_accept_enabled", lambda: False)
    monkeypatch.setattr(*CHANGED_RULES[reason]())
    start(hopper)
    (message,) = messages()
    assert "NOT active" in message and reason in message and not plugin.is_active


def goes_to_stock(plugin, step, **more):
    given = {"verify_input": step.drafts, "batch": step.batch, "sampling_info": step.info}
    given |= {"next_token_logits": step.logits, "candidates": step.tokens, "vocab_shard": None}
    stock = mock.Mock()
    return plugin.accept(names.EAGLE, stock, **given | more) is stock.return_value


def test_a_new_parameter_matters_only_when_it_is_used(plugin, server, reread, monkeypatch):
    signature = inspect.signature(eagle_utils._tree_accept)
    hint = inspect.Parameter("hint", inspect.Parameter.KEYWORD_ONLY, default=None)
    later = signature.replace(parameters=[*signature.parameters.values(), hint])
    monkeypatch.setattr(eagle_utils._tree_accept, "__signature__", later, raising=False)
    reread()
    step = made("chain", server, [{}])[0]()
    assert [goes_to_stock(plugin, step, **x) for x in ({}, {"hint": None}, {"hint": 1})] == [
        0,
        0,
        1,
    ]


def test_a_request_with_a_new_field_goes_to_stock(plugin, server, reread, messages, monkeypatch):
    class SamplingParams(sampling_params.SamplingParams, kw_only=True):
        typical_p: float = 1.0

    monkeypatch.setattr(sampling_params, "SamplingParams", SamplingParams)
    reread()
    for value in (1.0, 0.5):
        make, logits, *_ = made("chain", server, [{"presence_penalty": 1.0, "output": [3]}])
        (step := make()).batch.reqs = [Fields(sampling_params=SamplingParams(typical_p=value))]
        step.run_stages()
        is_edited = not torch.equal(step.logits, logits[0])
        assert goes_to_stock(plugin, step) == is_edited == (value < 1) == bool(messages())


@pytest.mark.parametrize("kind", ["chain", *BLOCKS])
def test_a_batch_with_a_new_field_or_fact_goes_to_stock(kind, plugin, server, reread, monkeypatch):
    class SamplingFacts(sampling_batch_info.SamplingFacts, frozen=True):
        need_typical_p: bool = False

    step, info = made(kind, server, [{}])[0](), sampling_batch_info.SamplingBatchInfo
    later = dataclasses.make_dataclass("Info", [("typical_ps", object, None)], bases=(info,))
    monkeypatch.setattr(sampling_batch_info, "SamplingBatchInfo", later)
    monkeypatch.setattr(sampling_batch_info, "SamplingFacts", SamplingFacts)
    reread()
    read, calls = plugin.release.accept, []

    def noting(*args):
        calls.append(args)
        return read(*args)

    monkeypatch.setattr(plugin.release, "accept", noting)
    step.run()
    assert read(*calls[0]) is not None
    step.info.typical_ps = torch.ones(1)
    assert read(*calls[0]) is None
    facts = msgspec.structs.asdict(step.info.facts) | {"need_typical_p": True}
    step.info.typical_ps, step.info.facts = None, SamplingFacts(**facts)
    assert read(*calls[0]) is None
