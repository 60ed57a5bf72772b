"""`check`, `bench` and the image, beside the real vLLM."""

import json
import re
from unittest import mock

import engines
import pytest
import vllm
from platform_setup import DEVICE, HAS_GPU
from test_processes import LAUNCH
from vllm.v1.worker.gpu.sample import logprob, output
from vllm.v1.worker.gpu.sample.sampler import Sampler

import manual
from helpers import run_python
from image import build_image, check_image
from specdec_jit import _check, _cli
from specdec_jit._bench.vllm import Vllm
from specdec_jit._launch.libraries import target_of
from specdec_jit._plugins.vllm import trial


@pytest.fixture(scope="module")
def deployment():
    assert _cli.main(["build", "--for", "vllm"]) == 0
    return _check.Deployment([target_of(DEVICE)], DEVICE, ["bfloat16"], 256)


def test_check_finds_a_tested_release_ready(deployment, capsys, monkeypatch):
    monkeypatch.delattr(trial, "compare")
    assert _check.check(deployment) == 0
    assert f"vLLM {vllm.__version__}\n  ready   The plugin will serve" in capsys.readouterr().out


CHANGES = {
    "passed its trial": (0, lambda patch: None),
    "compute_topk_scores": (1, lambda patch: patch.delattr(logprob, "compute_topk_scores")),
    "SamplerOutput": (1, lambda patch: patch.delattr(output, "SamplerOutput")),
    "VLLM_PLUGINS leaves it out": (1, lambda patch: patch.setenv("VLLM_PLUGINS", "another")),
    "needs a real model": (3, lambda patch: patch.setattr(Sampler, "__init__", lambda _, x: None)),
}


@pytest.mark.parametrize("finding", CHANGES)
def test_check_tries_a_later_release(finding, deployment, capsys, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    status, change = CHANGES[finding]
    change(monkeypatch)
    assert _check.check(deployment) == status
    assert finding in capsys.readouterr().out


def test_check_leaves_a_later_release_open_without_a_gpu(deployment, capsys, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    assert _check.check(deployment._replace(gpu=None)) == 3
    assert "repeat this check on the GPU" in capsys.readouterr().out


@pytest.mark.parametrize(("forbids", "status"), [("0", 3), ("1", 1)])
def test_check_names_the_build_for_missing_kernels(
    forbids, status, deployment, tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("SPECDEC_JIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("SPECDEC_JIT_NO_COMPILE", forbids)
    assert _check.check(deployment) == status and not list(tmp_path.iterdir())
    assert re.search(r"(\d+) of \1 kernels are missing.* build --for vllm", capsys.readouterr().out)


def test_the_engine_takes_the_manuals_examples_of_bench(tmp_path, monkeypatch):
    monkeypatch.setattr(vllm, "LLM", started := mock.Mock())
    for args in manual.benches("vllm", tmp_path):
        Vllm(args, tmp_path, "plugin")
        options = vllm.EngineArgs(**started.call_args.kwargs | {"model": str(tmp_path)})
        assert options.speculative_config["num_speculative_tokens"] == 3


def test_bench_compares_two_whole_engines(tmp_path):
    arguments = engines.arguments(tmp_path) | {"num_gpu_blocks_override": 160}
    model, _ = arguments.pop("model"), arguments.pop("worker_extension_cls")
    chat = {"messages": [{"role": "user", "content": "Hello"}]}
    (prompts := tmp_path / "prompts.jsonl").write_text(f'"A text"\n{json.dumps(chat)}\n')
    done = run_python(
        *(LAUNCH, "specdec_jit", "bench", "vllm", model, "--prompts", prompts, "--ignore-eos"),
        *("--sampling", "greedy", "--batches", 1, "--tokens", 4, "--rounds", 2),
        *["--steps"] * HAS_GPU,
        *("--json", tmp_path / "run.json", "--", *engines.as_flags(arguments)),
        VLLM_ENABLE_V1_MULTIPROCESSING=0,
    )
    titles, stock, ours, _ = done.stdout.splitlines()[-4:]
    assert "tokens a step" in titles and stock.startswith("greedy B=1   stock")
    assert "plugin" in ours and "2 of 2" in ours
    assert done.stderr.count("is active") == 1 and "[8/8" in done.stderr
    figures = json.loads((tmp_path / "run.json").read_text())["greedy B=1"]["plugin"]
    assert len(figures["tokens_per_s"]) == 2 and bool(figures.get("gpu_us")) == HAS_GPU


@pytest.mark.slow
def test_the_image(nvcc, tmp_path):
    check_image(build_image(tmp_path, "vllm"), "vllm")
