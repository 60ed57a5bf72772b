"""Loads the plugin through its entry point, as SGLang does."""

import logging
import os
import sys
from types import ModuleType

import pytest
import torch

from specdec_jit._bench.made_up import LOOPBACK
from specdec_jit._plugins.sglang.port import Scoring
from specdec_jit._plugins.sglang.step import Faults

os.environ.update(LOOPBACK, SPECDEC_JIT_PLUGIN="1")

# SGLang imports torchvision, whose operators do not load beside a torch without CUDA.
if not torch.version.cuda:
    sys.modules["torchvision._meta_registrations"] = ModuleType("no operators")


@pytest.fixture(scope="session")
def plugin():
    from sglang.srt.plugins import load_plugins

    from specdec_jit._plugins.sglang.hooks import register

    load_plugins()
    assert register.cache_info().currsize == 1
    return register()


@pytest.fixture
def server(plugin, monkeypatch):
    """The configuration of a server with one rank, and a function that changes its options."""
    from sglang.srt.runtime_context import get_context, get_parallel
    from sglang.srt.speculative.dflash_worker_v2 import _DflashDraftSampler

    # A start-up wraps this method for the whole process, which is undone after each test.
    monkeypatch.setattr(_DflashDraftSampler, "__call__", _DflashDraftSampler.__call__)
    group = type("Group", (), {"world_size": 1})()
    with (
        get_context().override_server_args(),
        get_parallel().override(tp_group=group, tp_rank=0),
        torch.device("cuda" if torch.cuda.is_available() else "cpu"),
        torch.compiler.set_stance("force_eager"),
    ):
        plugin.is_active, plugin.faults = True, Faults(torch.get_default_device())
        plugin.scoring, plugin.narrow_dtype = Scoring(), None
        yield lambda **options: get_context().override("test", **options)


@pytest.fixture
def hopper(monkeypatch):
    """Without a GPU, the CPU passes for one."""

    class Cpu(str):
        def __eq__(self, other):
            return other in ("cpu", "cuda")

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    return "cuda" if torch.cuda.is_available() else Cpu("cpu")


@pytest.fixture
def messages(caplog):
    caplog.set_level(logging.INFO, "sglang.specdec_jit")
    return lambda: [r.getMessage() for r in caplog.records if r.name == "sglang.specdec_jit"]
