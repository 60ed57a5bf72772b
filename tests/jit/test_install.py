"""The package as users get it: imported, and installed away from the checkout."""

import subprocess
import sys

import pytest

from helpers import ROOT, environment, run_python

USE_EVERYTHING = """
import torch, specdec_jit as s
for device in ["cpu", *["cuda"] * torch.cuda.is_available()]:
    for dtype in torch.float32, torch.float16, torch.bfloat16:
        for batch, drafts, size in (1, 1, 8), (9, 5, 3001):
            x = torch.randn(batch, drafts + 1, size, dtype=dtype, device=device)
            assert torch.allclose(s.softmax(x).sum(-1), torch.tensor(1.0))
            tokens = x[:, :-1].argmax(-1)
            assert (s.verify_chain(x, tokens, x[:, :-1]).num_accepted == drafts).all()
    parents = torch.arange(-1, drafts, device=device)
    assert s.verify_tree(x, x[..., 0].long() * 0, parents).status.sum() == 0
    for keep in (0, 9):
        assert s.propose(x, sampling=s.Sampling(), keep=keep)[0].min() >= 0
    assert s.draw_children(x, parents + 1, 2, drafting=None).min() >= 0
    assert s.tree_mask(parents).any()
print(s.__file__)
"""


LOAD_THE_PLUGIN = """
import importlib.metadata, sys
(entry,) = importlib.metadata.entry_points(group=sys.argv[1], name="specdec_jit")
before = set(sys.modules)
entry.load()()
print(sys.modules[entry.module].__file__, *set(sys.modules) - before)
"""


def test_import_does_nothing(tmp_path):
    code = """
import os, torch
before = dict(os.environ)
import specdec_jit
assert not torch.cuda.is_initialized() and not specdec_jit._launch.libraries.ready_exports
assert "PYTORCH_NVML_BASED_CUDA_CHECK" not in os.environ.keys() - before.keys()
"""
    run_python(
        "-c", code, cwd=tmp_path, HOME=tmp_path, SPECDEC_JIT_CACHE_DIR=None, XDG_CACHE_HOME=None
    )
    assert not list(tmp_path.iterdir())


def test_a_child_forked_after_import_works(device):
    code = f"""
import os, torch, specdec_jit
if os.fork() == 0:
    os._exit(int(specdec_jit.sample(torch.eye(9, device="{device.type}")[7:8], temperature=0)))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert run_python("-c", code, HOME=None).stdout == "7\n"


def test_the_command_line_reports_a_failure(tmp_path):
    command = [sys.executable, "-m", "specdec_jit", "build", "--arch", "70"]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (
        1,
        "error: specdec_jit needs sm_80 or newer, not sm_70\n",
    )


def test_building_for_an_engine_builds_only_its_modules(tmp_path):
    options = ["--for", "sglang", "--cache-dir", tmp_path]
    run_python(ROOT / "scripts/aot_build.py", *options, CUDA_VISIBLE_DEVICES="")
    built = {path.name.split("-")[0] for path in tmp_path.glob("*.so")}
    assert built == {"sglang", "verify", "propose", "head"}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout(tmp_path, source):
    pytest.importorskip("hatchling")
    if source == "wheel":  # by way of the sdist
        run_python("-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        requirement = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    site = tmp_path / "site"
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--target", site]
    run_python("-m", "pip", "install", *options, requirement)
    assert (site / "specdec_jit/py.typed").exists()
    assert run_python("-c", USE_EVERYTHING, cwd=site).stdout.startswith(str(site))

    for engine, group in (("vllm", "vllm.general_plugins"), ("sglang", "sglang.srt.plugins")):
        off, on = (
            run_python("-c", LOAD_THE_PLUGIN, group, cwd=site, SPECDEC_JIT_PLUGIN=switch)
            for switch in (None, 1)
        )
        file, *imported = off.stdout.split()
        assert file.startswith(str(site)) and imported == ["_specdec_jit_plugins"]
        assert f"specdec_jit._plugins.{engine}.hooks" in on.stdout.split()
        assert f"No module named '{engine}'" in on.stderr and "NOT active" in on.stderr
    assert (site / "specdec_jit/compat/_generate/custom_generate/generate.py").exists()
