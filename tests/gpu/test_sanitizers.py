"""compute-sanitizer's four tools, on every kernel and kind of schedule."""

import re
import shutil
import subprocess
import sys

import pytest

from gpu.sanitizer_workload import PARTS
from helpers import ROOT, environment, run_python

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module", autouse=True)
def _built():
    if not shutil.which("compute-sanitizer"):
        pytest.skip("no compute-sanitizer")
    run_python("-m", "specdec_jit", "build")


def sanitize(tool, *arguments):
    # initcheck has to see what torch's kernels write.
    watched = [] if tool == "initcheck" else ["--kernel-name=kns=specdec"]
    options = [f"--tool={tool}", "--show-backtrace=no", "--print-limit=0", *watched]
    if tool == "synccheck":
        options.append("--num-cuda-barriers=64")
    done = subprocess.run(
        ["compute-sanitizer", *options, sys.executable, *arguments],
        env=environment(PYTORCH_NO_CUDA_MEMORY_CACHING=1),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0 and "finished" in done.stdout, done.stdout[:6000] + done.stderr
    return done.stdout


@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "initcheck", "synccheck"])
@pytest.mark.parametrize("part", PARTS)
def test_the_kernels_are_clean(part, tool):
    # synccheck 2025.3 itself faults on even a minimal kernel with an mbarrier in clusters of 16.
    most_blocks = "8" if tool == "synccheck" else "0"
    output = sanitize(tool, ROOT / "tests/gpu/sanitizer_workload.py", most_blocks, part)
    if tool == "initcheck":  # torch's own topk does not pass
        _, ours, report = output.partition("specdec")
        assert "SUMMARY" in output and not ours, report[:6000]
    else:
        assert re.search(r"SUMMARY.*\b0 errors", output) and "Warning" not in output, output[:6000]


def test_a_planted_fault_is_seen():
    code = "import torch, specdec_jit as s; s.sample(torch.empty(1, 8, device='cuda')).item()"
    output = sanitize("initcheck", "-c", code + "; print('finished')")
    assert "Uninitialized" in output and "specdec" in output
