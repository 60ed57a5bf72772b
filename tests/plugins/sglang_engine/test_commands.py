"""`check`, `bench` and the image, beside the real SGLang."""

import json
from unittest import mock

import pytest
import sglang
import torch
from sglang.srt.entrypoints import engine
from sglang.srt.server_args import ServerArgs
from sglang.srt.speculative import eagle_utils
from test_later_releases import CHANGED_RULES, later  # noqa: F401
from test_whole_engine import SMALL

import manual
from helpers import run_python
from image import build_image, check_image
from specdec_jit import _check, _cli
from specdec_jit._bench import command
from specdec_jit._bench import sglang as bench
from specdec_jit._launch.libraries import target_of
from specdec_jit._plugins.sglang.port import Server

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="module")
def deployment():
    assert _cli.main(["build", "--for", "sglang"]) == 0
    return _check.Deployment([target_of(DEVICE)], DEVICE, ["bfloat16"], 3000)


def test_check_finds_a_tested_release_ready(deployment, capsys):
    assert _check.check(deployment) == 0
    assert f"SGLang {sglang.__version__}\n  ready   The plugin will" in capsys.readouterr().out


CHANGES = {
    "passed its trial": (0, lambda patch: None),
    "top_p": (1, lambda patch: patch.setattr(*CHANGED_RULES["top_p"]())),
    "_tree_accept": (1, lambda patch: patch.delattr(eagle_utils, "_tree_accept")),
    "SGLANG_PLUGINS leaves it out": (1, lambda patch: patch.setenv("SGLANG_PLUGINS", "another")),
}


@pytest.mark.parametrize("finding", CHANGES)
def test_check_tries_a_later_release(finding, deployment, later, capsys, monkeypatch):  # noqa: F811
    monkeypatch.setattr(eagle_utils, "_fused_accept_enabled", lambda: False)
    if DEVICE.type == "cpu":
        monkeypatch.setattr(Server, "check", lambda _: None)
    status, change = CHANGES[finding]
    change(monkeypatch)
    assert _check.check(deployment) == status
    assert finding in capsys.readouterr().out


def test_bench_hands_the_engine_its_flags(tmp_path, monkeypatch):
    monkeypatch.setattr(engine, "Engine", started := mock.Mock())
    monkeypatch.setenv("SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE", "")
    args = _cli._parser().parse_args(["bench", "sglang", "MODEL", "--together"])
    args.engine_flags = [
        "--speculative-algorithm",
        "EAGLE3",
        "--max-total-tokens",
        "99",
        "--tp",
        "2",
    ]
    command.ENGINES["sglang"](args, tmp_path, "best")
    options = ServerArgs(**started.call_args.kwargs)
    assert (options.model_path, options.speculative_algorithm) == ("MODEL", "EAGLE3")
    assert (options.max_total_tokens, options.max_running_requests, options.tp_size) == (99, 32, 2)
    assert options.speculative_use_block_verification


def test_the_engine_takes_the_manuals_examples_of_bench(tmp_path, monkeypatch):
    monkeypatch.setattr(bench, "Sglang", started := mock.Mock())
    for args in manual.benches("sglang", tmp_path):
        bench.start(args, tmp_path, "plugin")
        assert ServerArgs(**started.call_args.args[0]).speculative_algorithm.startswith("EAGLE")


@pytest.mark.gpu
def test_bench_compares_two_whole_engines(tmp_path):
    flags = [f"--attention-backend={SMALL['attention_backend']}", "--max-running-requests=4"]
    flags += ["--disable-prefill-cuda-graph", "--disable-flashinfer-autotune"]
    run_python(
        *("-m", "specdec_jit", "bench", "sglang", "--made-up", "small", "--steps"),
        *("--batches", 4, "--tokens", 32, "--rounds", 2, "--json", tmp_path / "run.json"),
        *("--", *flags, "--max-total-tokens=8192"),
    )
    for figures in json.loads((tmp_path / "run.json").read_text())["greedy B=4"].values():
        assert min(figures["tokens_per_step"]) > 2 and figures["gpu_us"] and figures["step_ms"]


@pytest.mark.slow
def test_the_image(nvcc, tmp_path):
    no_operators = (
        "import sys; sys.modules['torchvision._meta_registrations'] = sys"  # see conftest
    )
    preamble = "" if torch.version.cuda else no_operators
    check_image(build_image(tmp_path, "sglang", preamble), "sglang")
