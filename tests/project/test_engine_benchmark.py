"""`python -m specdec_jit bench`, with an engine that only pretends."""

import json
import os
import re

import pytest

from specdec_jit import _cli
from specdec_jit._bench import command, report


class Pretender:
    """It counts its turns in a file. Its step takes as long as its variant's name is."""

    tokenizer = None

    def __init__(self, args, folder, variant):
        self.variant, self.trace = variant, args.json.with_name("trace")
        if args.engine_flags == ["--break", variant]:
            raise MemoryError("no room")
        self.note("starts")

    def note(self, event):
        with self.trace.open("a") as trace:
            print(self.variant, event, file=trace)

    def watch(self, requests, profiles):
        self.figures = lambda: {"gpu_us" if profiles else "step_ms": [len(self.variant)]}

    def generate_and_count(self, prompts, requests, tokens):
        self.note(prompts[0][0])
        is_on = {"require": 1, "0": 0}[os.environ["SPECDEC_JIT_PLUGIN"]]
        return [[is_on and n == 0] for n in range(len(prompts))], prompts[0][0] + is_on

    def close(self):
        self.note("ends")


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Returns the exit status, and what the engines have done."""
    monkeypatch.setitem(command.ENGINES, "json", Pretender)  # under the name of any module
    (prompts := tmp_path / "prompts.jsonl").write_text('[1]\n[9]\n\n{"prompt": [3]}\n')

    def run(*more):
        files = ["--prompts", str(prompts), "--json", str(tmp_path / "run.json")]
        sizes = ["--sampling", "greedy", "--batches", "2", "--rounds", "2"]
        status = _cli.main(["bench", "json", "MODEL", *files, *sizes, *more])
        return status, ", ".join((tmp_path / "trace").read_text().splitlines())

    return run


def test_the_engines_run_one_after_the_other_on_the_same_prompts(bench, capsys):
    turns = "{0} starts, {0} 1, {0} 1, {0} 3, {0} ends"
    assert bench() == (0, f"{turns.format('plugin')}, {turns.format('stock')}")
    shown = capsys.readouterr()
    _, stock, ours, _ = shown.out.splitlines()
    assert re.fullmatch(r"greedy B=2 +stock +\S+ ± \S+ +2.000 ± 1.414", stock)
    assert re.search(r"plugin .* 3.000 ± 1.414 +[+-]\S+% ± \S+ +2 of 4$", ours)
    assert re.findall(r"\[(\d)/8", shown.err) == list("12345678")


def test_engines_that_run_together_take_turns(bench, tmp_path):
    _, trace = bench("--together", "--steps")
    assert "stock 1, plugin 1, stock 1, stock 3, plugin 3" in trace
    stock, ours = json.loads((tmp_path / "run.json").read_text())["greedy B=2"].values()
    assert (stock["step_ms"], ours["gpu_us"], len(ours["tokens_per_s"])) == ([5, 5], [6], 2)


def test_an_engine_that_fails_is_named_and_the_others_end(bench, capsys):
    assert bench("--together", "--", "--break", "stock") == (1, "plugin starts, plugin ends")
    assert "the stock engine has failed with MemoryError('no room')" in capsys.readouterr().err


def test_a_gain_pairs_the_rounds():
    assert report.gain([100, 1000], [110, 1300]) == pytest.approx((20, 10))


@pytest.mark.parametrize(
    ("options", "content", "cause"),
    [
        ([], '"fine"\n{"text": "x"}', "line 2 is no text"),
        ([], '[1, "a"]', "line 1 is no text"),
        ([], "{", "line 1: Expecting"),
        ([], "\n", "has no prompt"),
        (["--sampling", "chatty"], "[1]", "chatty is neither"),
        (["--rounds", "1"], "[1]", "at least 2"),
    ],
)
def test_bad_input_is_named_before_an_engine_starts(options, content, cause, tmp_path, capsys):
    (prompts := tmp_path / "prompts.jsonl").write_text(content)
    with pytest.raises(SystemExit):
        _cli.main(["bench", "vllm", "MODEL", "--prompts", str(prompts), *options])
    assert cause in capsys.readouterr().err
