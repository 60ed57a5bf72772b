"""The manual's shell examples, as they are written but with less work to do."""

import re
import runpy
import sys

import pytest

import manual
import real_logits
from helpers import ROOT, run_python
from specdec_jit import _cli
from specdec_jit._jit.cache import Cache
from specdec_jit._launch.modules import MODULES

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# How each example starts, and where it runs. Both engines have a test_commands.py.
TESTED_IN = {
    "python -m specdec_jit info": "this file",
    "python -m specdec_jit build": "this file",
    "python scripts/aot_build.py": "this file",
    "export SPECDEC_JIT_": "this file",
    "scripts/demo.sh": "this file",
    "python scripts/acceptance.py": "this file",
    "python scripts/benchmark_transformers.py": "this file",
    "python scripts/benchmark.py": "this file",
    "python scripts/publish.py": "test_figures.py",
    "python -m specdec_jit check": "test_commands.py",
    "python -m specdec_jit bench": "test_commands.py, up to the engine's start",
    "docker build": "test_commands.py, which runs the Dockerfile's steps",
    "pip install": "test_install.py, and with the Dockerfile's steps",
    "SPECDEC_JIT_PLUGIN=1 vllm serve": "test_processes.py",
    "SPECDEC_JIT_PLUGIN=1 sglang serve": "test_whole_engine.py, without the HTTP server",
    "scripts/test.sh": "CI",
}


def examples(start):
    return pytest.mark.parametrize("words", manual.commands(start), ids=" ".join)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """A function that runs a script in this process, and returns what it has printed."""
    monkeypatch.chdir(tmp_path)

    def script(path, *arguments):
        monkeypatch.setattr(sys, "argv", [path, *map(str, arguments)])
        monkeypatch.setattr(sys, "path", sys.path.copy())
        try:
            runpy.run_path(str(ROOT / path), run_name="__main__")
        except SystemExit as end:
            assert not end.code
        return capsys.readouterr().out

    return script


def test_every_example_has_a_test():
    lines = map(" ".join, manual.commands())
    assert [line for line in lines if not line.startswith(tuple(TESTED_IN))] == []


def test_the_text_too_names_real_scripts_and_flags(run):
    text = "".join(page.read_text() for page in manual.PAGES)
    for script, rest in re.findall(r"(scripts/\w+\.(?:py|sh))([^`#\n]*)", text):
        assert (ROOT / script).exists()
        for flag in re.findall(r"--[a-z-]+", rest):
            assert flag in run(script.replace("demo.sh", "demo.py"), "--help"), (script, flag)


def test_info_shows_the_exported_settings():
    (info,), (export,) = map(manual.commands, ("python -m specdec_jit info", "export "))
    shown = run_python(*info[1:], **dict(own.split("=") for own in export[1:])).stdout
    assert "cache: /opt/kernels" in shown and "compiling at run time: forbidden" in shown


@pytest.mark.slow
def test_the_builds(nvcc, run, monkeypatch, tmp_path):
    """Each builds one small module, for all its targets."""
    for name in ("artifacts_for", "artifacts_in"):
        monkeypatch.setattr(_cli, name, lambda *_, **__: [MODULES["history"]])
    (script,) = manual.commands("python scripts/aot_build.py")
    assert "history for sm_90" in run(*script[1:])
    assert all(_cli.main(arguments) == 0 for arguments in manual.arguments_of("build"))
    built = {entry.target for entry in Cache(tmp_path / "kernels").entries()}
    assert built == {"cpu", "sm_80", "sm_90", "sm_100", "sm_120"}


@examples("scripts/demo.sh")
def test_the_demo(words, run):
    real_logits.models()
    output = run("scripts/demo.py", *words[1:], "--tokens", 12, "--prompt", "Hello")
    assert output.startswith("Hello") and "per target pass" in output and "block" in output


@pytest.mark.slow
@examples("python scripts/acceptance.py")
def test_the_acceptance_lengths(words, run):
    real_logits.models()
    own = (word.replace("MODEL", "distilbert/distilgpt2") for word in words[1:])
    rows = [line.split(" | ") for line in run(*own, "--contexts", 1).splitlines()[2:]]
    assert len(rows) >= 4 and all(1 < float(row[2].split()[0]) <= 9 for row in rows)


@pytest.mark.slow
@examples("python scripts/benchmark_transformers.py")
def test_the_benchmark_of_generate(words, run):
    real_logits.models()
    less = "--target", CHAT_MODEL, "--draft", CHAT_MODEL, "--tokens", 2, "--only", "plain|our a"
    titles, *rows = run(*words[1:], *less).splitlines()
    assert "our assistant" in titles and len(rows) == 4


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_benchmark_of_the_kernels(device, run, monkeypatch):
    monkeypatch.setattr("bench.cpu.VOCABULARY", 1000)
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)
    monkeypatch.setattr("bench.shards.VOCABULARY", 8192)
    monkeypatch.setattr("bench.harness.ROTATED_BYTES", 1)
    for words in manual.commands("python scripts/benchmark.py"):
        if ("--cpu" in words) == (device == "cpu") and not {"--sweep", "--schedules"} & {*words}:
            output = run(*words[1:], "--only", "^chain greedy B=1$", "--skip-peers")
            assert " ours " in output
