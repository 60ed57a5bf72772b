"""The plugin takes over whole, or says why not."""

from types import SimpleNamespace as Fields

import pytest
import torch
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.sampling import penalties
from sglang.srt.speculative import eagle_utils, spec_utils
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from steps import BLOCKS, TREES
from test_accepts import made, random_requests

from helpers import run_python
from specdec_jit._jit import loader
from specdec_jit._plugins.sglang import hooks, support
from specdec_jit._plugins.sglang.step import faults_on

HOOKS_APPLIED = """
import sys
from sglang.srt.plugins import HookRegistry, load_plugins
load_plugins()
print(len(HookRegistry._patched), "specdec_jit" in sys.modules)
"""


def start(algorithm=SpeculativeAlgorithm.EAGLE, device="cuda"):
    """Run the hook that follows the making of a scheduler's draft worker."""
    ((_, hook, _),) = HookRegistry._hooks[support.START.replace(":", ".")]
    worker, model = Fields(model_runner=Fields(device=device)), Fields(vocab_size=3000)
    hook(
        None, Fields(spec_algorithm=algorithm, tp_worker=worker, draft_worker=1, model_config=model)
    )


@pytest.fixture
def hopper(plugin, monkeypatch):
    """Without a GPU, the warm-up runs on the CPU."""
    warm_up, device = plugin.warm_up, "cuda" if torch.cuda.is_available() else "cpu"
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    monkeypatch.setattr(plugin, "warm_up", lambda *given: warm_up(*given[:2], device))


def test_nothing_changes_without_the_switch():
    assert run_python("-c", HOOKS_APPLIED, SPECDEC_JIT_PLUGIN=None).stdout.split()[-2:] == [
        "0",
        "False",
    ]


@pytest.mark.parametrize(
    ("reason", "change"),
    [
        ("_tree_accept takes tree", (eagle_utils, "_tree_accept", lambda tree: None)),
        ("PenaltyTables takes window", (penalties, "PenaltyTables", lambda window: None)),
        ("_tree_accept", (eagle_utils, "_tree_accept")),
    ],
)
def test_another_release_is_left_alone(reason, change, plugin, messages, monkeypatch):
    (monkeypatch.setattr if len(change) == 3 else monkeypatch.delattr)(*change)
    monkeypatch.delattr(HookRegistry, "register")
    assert hooks.register.__wrapped__() is None
    (message,) = messages()
    assert "NOT active" in message and reason in message


@pytest.mark.parametrize(
    "reason", ["did not apply", "no speculative", "NVIDIA", "SIMULATE_ACC_LEN"]
)
def test_it_declines_a_server_with_the_reason(
    reason, plugin, server, hopper, messages, monkeypatch
):
    if reason == "did not apply":
        lost = support.DSPARK.replace(":", ".")
        monkeypatch.setattr(HookRegistry, "_patched", HookRegistry._patched - {lost})
    if reason == "SIMULATE_ACC_LEN":
        monkeypatch.setattr(spec_utils, reason, 3)
    algorithm = SpeculativeAlgorithm["NONE" if reason == "no speculative" else "EAGLE"]
    start(algorithm, "npu" if reason == "NVIDIA" else "cuda")
    (message,) = messages()
    assert "NOT active" in message and reason in message and not plugin.is_active


@pytest.mark.parametrize("kind", TREES + BLOCKS)
def test_no_kernel_is_loaded_after_start_up(kind, server, hopper, messages, monkeypatch, unload):
    steps = [made(kind, server, own)[0] for own in ([{}], [{"top_p": 0.5}], random_requests(9))]
    names = {"tree": "NGRAM", "dflash": "DFLASH", "selector": "DFLASH"}
    unload()
    start(SpeculativeAlgorithm[names.get(kind, "EAGLE" if kind in TREES else "DSPARK")])
    assert "is active" in messages()[0]
    assert not faults_on(torch.zeros(1).device).tensor.any()
    monkeypatch.delattr(loader.Loader, "load_if_cached")
    monkeypatch.delattr(loader.Loader, "load")
    assert all(step().run()[0, 0] >= 0 for step in steps)
