"""The parts of the benchmark that need no GPU."""

import json
import re

import pytest
import torch

import benchmark
import specdec_jit
from bench import chains, corners, harness, schedules, sweep, trees
from bench.chain_pipelines import Shape
from helpers import ROOT, run_python


def test_the_chart_shows_each_speed_up(tmp_path):
    names = [name for name, _ in (*chains.cases(), *trees.cases())]
    cases = {
        name: {"us": {"ours": 5.0}, "floor": 1.0, "speedup": 0.9 + place / 10}
        for place, name in enumerate(filter(re.compile("chain|served|tree [^q]").match, names))
    }
    (tmp_path / "run.json").write_text(json.dumps({"device": "GPU", "cases": cases}))
    run_python(ROOT / "scripts/benchmark.py", "--chart", "run.json", "speed.svg", cwd=tmp_path)
    shown = re.findall(r">([\d.]+)\N{MULTIPLICATION SIGN}<", (tmp_path / "speed.svg").read_text())
    assert sorted(map(float, shown)) == pytest.approx(sorted(c["speedup"] for c in cases.values()))


def test_the_schedules_to_try_fit_the_batch():
    small, large = (set(schedules.candidates(batch, 4, 132)) for batch in (1, 256))
    assert {(4, 16, 8), (1, 8, 16)} <= small and (1, 1, 4) not in small
    assert {(1, 2, 8), (2, 1, 16)} <= large and (4, 16, 8) not in large
    assert all(teams <= 4 and blocks * readers <= 128 for teams, blocks, readers in small | large)


def test_a_cliff_is_time_that_outgrows_the_bytes():
    points = [("a", 10, 100), ("b", 30, 400), ("c", 45, 200), ("d", 54, 200)]
    assert sweep.steepest(points) == (1.5, points[1], points[2])


@pytest.mark.parametrize("op", ["verify", "propose"])
@pytest.mark.parametrize("corner", corners.CORNERS)
def test_each_corner_is_a_valid_request(op, corner, monkeypatch):
    """One that is flagged would be timed with its settings turned off."""
    monkeypatch.setattr(harness, "DEVICE", "cpu")
    monkeypatch.setattr(harness, "ROTATED_BYTES", 1)
    statuses, verify = [], specdec_jit.verify_chain

    def noting(*args, **keywords):
        statuses.append((result := verify(*args, **keywords)).status)
        return result

    monkeypatch.setattr(specdec_jit, "verify_chain", noting)
    case = corners.case(op, corner, Shape(2, 3, 10_000))
    for name, run in case.runners.items():
        assert 1 <= case.quality(name, [run(case.inputs[0])])[1] <= (1 if op == "propose" else 4)
    assert len(statuses) == 2 * (op == "verify") and not any(map(torch.any, statuses))


def test_a_runner_may_not_change_the_inputs_of_the_next(monkeypatch):
    monkeypatch.setattr(benchmark, "rest", lambda: None)
    monkeypatch.setattr(benchmark, "time_us", lambda calls: (2.0, [call() for call in calls]))

    def measure(peer):
        inputs, runners = [torch.ones(3)], {"ours": torch.neg, "peer": peer}
        case = harness.Case(inputs, runners, None, harness.tokens_per_step, inputs)
        return benchmark.measure(case, False, 1.0)

    assert measure(torch.neg)["speedup"] == 1
    with pytest.raises(RuntimeError, match="peer has changed its inputs"):
        measure(torch.neg_)
