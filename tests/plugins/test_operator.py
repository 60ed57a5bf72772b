"""The switch, the counters' outlets, and `check` where there is no engine."""

import logging
import subprocess
import sys
import threading
from importlib.machinery import PathFinder
from unittest import mock

import pytest
import torch

import _specdec_jit_plugins as entry_points
from helpers import environment
from specdec_jit import _cli
from specdec_jit._plugins.core import counters, engine
from specdec_jit._plugins.core.drafts import Teacher


@pytest.mark.parametrize("value", ["requre", "2", "required"])
def test_a_misspelt_switch_ends_start_up(value, monkeypatch):
    monkeypatch.setenv("SPECDEC_JIT_PLUGIN", value)
    with pytest.raises(SystemExit, match=f"must be 0, 1 or require, got '{value}'"):
        entry_points.register_with_sglang()


@pytest.mark.parametrize(("value", "ending"), [("1", ImportError), ("Require", SystemExit)])
def test_a_package_that_cannot_be_imported_ends_a_start_up_that_requires_it(
    value, ending, monkeypatch
):
    monkeypatch.setenv("SPECDEC_JIT_PLUGIN", value)
    monkeypatch.setattr(entry_points, "import_module", mock.Mock(side_effect=ImportError("ffi")))
    with pytest.raises(ending, match="ffi"):
        entry_points.register_with_sglang()


def test_the_last_steps_before_a_pause_are_logged(device, caplog, monkeypatch):
    monkeypatch.delenv("PROMETHEUS_MULTIPROC_DIR", raising=False)
    monkeypatch.setattr(threading, "Timer", timers := mock.Mock())
    caplog.set_level(logging.INFO)
    own, teacher = counters.Counters(), Teacher(2, 1, device)
    own.add(counters.ENGINE, 50)  # the warm-up
    own.begin(logging.getLogger("engine"), lambda: 7, teacher)
    for timer, scale in enumerate((0.5, 0.25), 1):
        teacher.tuner._tunings[1, 0] = scale
        own.add(counters.PLUGIN, 3), own.add(counters.MIXED, 1), own.accepted.update([0, 1, 2, 2])
        torch.zeros(1).tolist()  # waits for the GPU
        assert timers.call_count == timer
        _, publish, arguments = timers.call_args.args
        publish(*arguments)
    assert caplog.messages[1] == (
        "specdec_jit since start-up: request steps by route: plugin 6, mixed 2, engine 0; "
        "flagged: 7; acceptance rate by position: 0.750, 0.500; "
        "draft temperature scale by position: 1.00, 0.25"
    )


@pytest.mark.parametrize("folders", [(), ("vllm", "sglang")], ids=["nothing", "clones"])
def test_the_commands_fail_where_there_is_no_engine(folders, tmp_path, capsys, monkeypatch):
    for name in folders:
        (tmp_path / name).mkdir()
    monkeypatch.setattr(
        engine, "find_spec", lambda name: PathFinder.find_spec(name, [str(tmp_path)])
    )
    assert _cli.main(["check"]) == _cli.main(["bench", "vllm", "MODEL"]) == 1
    said = capsys.readouterr()
    assert "Found no vllm or sglang" in said.out and "vllm is not installed" in said.err


@pytest.mark.parametrize(
    ("source", "finding"),
    [
        ("import lost_package", "Mend its installation"),
        ("__version__ = '0.9.2'", "install one of the tested releases"),
    ],
)
def test_check_tells_a_broken_engine_from_an_old_one(source, finding, tmp_path):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm/__init__.py").write_text(source)
    command = [sys.executable, "-m", "specdec_jit", "check", "--for", "vllm"]
    done = subprocess.run(command, env=environment(), cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and finding in done.stdout
