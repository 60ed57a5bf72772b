"""The plugin takes over whole, or says why not."""

from types import SimpleNamespace as Fields

import pytest
import sglang
import torch
from sglang.srt import plugins
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.sampling import penalties
from sglang.srt.sampling.logit_bias import LogitBiasRows
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.sampling.verify_rows import VerifyRows
from sglang.srt.speculative import eagle_utils, spec_utils
from sglang.srt.speculative.eagle_info import EagleVerifyInput
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from steps import BLOCKS, TREES
from test_accepts import made, random_requests

from helpers import run_python
from specdec_jit._jit import loader
from specdec_jit._plugins.sglang import hooks
from specdec_jit._plugins.sglang.port import names

HOOKS_APPLIED = """
import sys
from sglang.srt.plugins import HookRegistry, load_plugins
load_plugins()
print(len(HookRegistry._patched), "specdec_jit" in sys.modules)
"""


ALGORITHMS = {"tree": "NGRAM", "dflash": "DFLASH", "selector": "DFLASH"}


def start(device, kind="chain", algorithm=None, model=None, **more):
    """Run the hook around the making of a scheduler's draft worker."""
    ((_, hook, _),) = HookRegistry._hooks[names.START.replace(":", ".")]
    algorithm = algorithm or ALGORITHMS.get(kind, "EAGLE" if kind in TREES else "DSPARK")
    scheduler = Fields(
        spec_algorithm=SpeculativeAlgorithm[algorithm],
        tp_worker=Fields(model_runner=Fields(device=device, model=model or torch.nn.Module())),
        draft_worker=Fields(),
        model_config=Fields(vocab_size=3000, dtype=torch.bfloat16),
    )
    vars(scheduler).update(more)
    hook(lambda _: None, scheduler)
    return scheduler


def test_nothing_changes_without_the_switch():
    assert run_python("-c", HOOKS_APPLIED, SPECDEC_JIT_PLUGIN=None).stdout.split()[-2:] == [
        "0",
        "False",
    ]


@pytest.mark.parametrize(
    ("reason", "change"),
    [
        ("lacks verify_input", (eagle_utils, "_tree_accept", lambda tree: None)),
        ("lacks counts", (penalties, "PenaltyTables", lambda window: None)),
        ("another order", (LogitBiasRows, "apply", lambda self, rows_per_request, logits: None)),
        ("_tree_accept", (eagle_utils, "_tree_accept")),
        ("VerifyRows lacks is_block", (VerifyRows, "is_block")),
        ("EagleVerifyInput lacks tree_topk", (EagleVerifyInput, "tree_topk")),
        ("ZeroDivisionError", (SamplingParams, "normalize", lambda *_: 1 // 0)),
    ],
)
def test_another_release_is_left_alone(reason, change, plugin, messages, monkeypatch):
    (monkeypatch.setattr if len(change) == 3 else monkeypatch.delattr)(*change)
    monkeypatch.delattr(HookRegistry, "register")
    assert hooks.register.__wrapped__() is None
    (message,) = messages()
    assert f"NOT active in SGLang {sglang.__version__}" in message and reason in message
    assert "Upgrade specdec_jit" in message


@pytest.mark.parametrize("reason", ["did not apply", "not speculate", "NVIDIA", "SIMULATE_ACC_LEN"])
def test_it_declines_a_server_with_the_reason(
    reason, plugin, server, hopper, messages, monkeypatch
):
    if reason == "did not apply":
        lost = names.DSPARK.replace(":", ".")
        monkeypatch.setattr(HookRegistry, "_patched", HookRegistry._patched - {lost})
    if reason == "SIMULATE_ACC_LEN":
        monkeypatch.setattr(spec_utils, reason, 3)
    if reason == "NVIDIA":
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (7, 5))
    plugin.is_active = False
    start(hopper, algorithm="NONE" if reason == "not speculate" else None)
    (message,) = messages()
    assert "NOT active" in message and reason in message and not plugin.is_active


@pytest.mark.parametrize("kind", TREES + BLOCKS)
def test_no_kernel_is_loaded_after_start_up(
    kind, plugin, server, hopper, messages, monkeypatch, unload
):
    steps = [made(kind, server, own)[0] for own in ([{}], [{"top_p": 0.5}], random_requests(9))]
    unload()
    start(hopper, kind)
    assert "is active" in messages()[0]
    assert not plugin.faults.tensor.any()
    monkeypatch.delattr(loader.Loader, "load_if_cached")
    monkeypatch.delattr(loader.Loader, "load")
    assert all(step().run()[0, 0] >= 0 for step in steps)
    assert all(step().ask_for_logprobs().run()[0, 0] >= 0 for step in steps)


def test_where_it_is_required_start_up_fails_with_the_reason(plugin, server, hopper, monkeypatch):
    monkeypatch.setenv("SPECDEC_JIT_PLUGIN", "require")
    with pytest.raises(RuntimeError, match=r"cannot serve SGLang .* does not speculate"):
        start(hopper, algorithm="NONE")


def test_sglangs_loader_does_not_swallow_that_failure(monkeypatch):
    monkeypatch.setenv("SPECDEC_JIT_PLUGIN", "require")
    monkeypatch.setattr(plugins, "_plugins_loaded", False)
    monkeypatch.setattr(hooks, "register", hooks.register.__wrapped__)
    monkeypatch.delattr(eagle_utils, "_tree_accept")
    with pytest.raises(SystemExit, match=r"cannot serve SGLang .*_tree_accept"):
        plugins.load_plugins()
