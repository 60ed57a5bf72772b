"""Compiles the real kernels for real GPUs, which takes minutes and needs none."""

import itertools
import logging
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from helpers import run_python
from jit.test_install import USE_EVERYTHING
from specdec_jit import _cli, softmax
from specdec_jit._jit.cache import Cache
from specdec_jit._jit.loader import Prebuilder
from specdec_jit._jit.spec import CPU, Cubin, Target
from specdec_jit._launch import libraries
from specdec_jit._launch.abi import SOURCES
from specdec_jit._launch.modules import MODULES, PACKINGS, VARIANTS, artifacts_for

pytestmark = pytest.mark.slow
HOPPER = Target(90)


def spilled_bytes(messages):
    """By kernel, from what `ptxas -v` has said."""
    report = re.compile(r"compiled (\w+) for sm_90\n.*?(\d+) bytes spill stores", re.DOTALL)
    return {found[1]: int(found[2]) for found in map(report.search, messages) if found}


def covering(target):
    """Each set of features, and in turn each packing, since the two vary independently.

    With SPECDEC_JIT_TEST_EVERY_VARIANT set, it is every variant instead.
    """
    if os.environ.get("SPECDEC_JIT_TEST_EVERY_VARIANT"):
        return artifacts_for(target)
    packings, chosen = itertools.cycle(PACKINGS), list(MODULES.values())
    for family in VARIANTS.values() if target.arch else ():
        chosen += family.generals()
        chosen += [family.variant(own, next(packings)) for own in family.tuned_features]
    return list(dict.fromkeys(chosen))


def test_a_prebuilt_folder(nvcc, tmp_path, caplog, monkeypatch, unload):
    """It can be moved, it needs no compiler, and its tuned kernels for chains do not spill."""
    gpus = {HOPPER, *map(libraries.target_of, _cli._gpus())}
    prebuilt = tmp_path / "prebuilt"
    options = ["--arch", *(str(gpu.arch) for gpu in gpus), "--cache-dir", str(prebuilt)]
    monkeypatch.setattr(_cli, "artifacts_for", covering)
    with caplog.at_level(logging.DEBUG, "specdec_jit"):
        assert _cli.main(["build", *options]) == 0
    spills = spilled_bytes(caplog.messages)
    chains = [name for name in spills if "chains" in name and "every_rule" not in name]
    assert len(chains) >= 28 and {name: spills[name] for name in chains if spills[name]} == {}

    count = sum(len(covering(target)) for target in (CPU, *gpus))
    moved = shutil.move(prebuilt, tmp_path / "moved")
    bare = {"SPECDEC_JIT_CACHE_DIR": moved, "PATH": tmp_path, "CXX": None, "CUDA_HOME": tmp_path}
    assert "compiling" not in run_python("-c", USE_EVERYTHING, **bare).stderr
    info = run_python("-m", "specdec_jit", "info", **bare).stdout
    assert sum(map(int, re.findall(r" (\d+) of \d+ ready", info))) == count
    assert "no C++ compiler" in info

    if not torch.cuda.is_available():
        monkeypatch.setenv("SPECDEC_JIT_CACHE_DIR", str(moved))
        monkeypatch.setattr(libraries, "target_of", lambda device: HOPPER)
        unload()
        # With no driver at all, a launch takes the path of a driver that is too old.
        message = r"built with CUDA \d+, and the driver supports CUDA 0"
        with pytest.raises(RuntimeError, match=message):
            softmax(torch.ones(4))

    assert f"Removed {count}" in run_python("-m", "specdec_jit", "clean", **bare).stdout
    assert not list(moved.iterdir())


@pytest.mark.parametrize("arch", [80, 100])
def test_other_generations_compile(nvcc, tmp_path, arch):
    """Every module's GPU code, the general kernels, which have every feature, and every tile.

    The host's code is the same as for sm_90.
    """
    modules = [Cubin(name, module.cuda[-1], 0) for name, module in MODULES.items()]
    general = [cubin for family in VARIANTS.values() for cubin in family.generals()]
    tiles = [
        c for c in VARIANTS["verify"].tuned() if "sampled_drafts_chains_filters_block" in c.name
    ]
    builder = Prebuilder(SOURCES, Target(arch), Cache(tmp_path))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        built = list(pool.map(builder.build, [*general, *modules, *tiles]))
    assert len(tiles) == 12 and all(path.stat().st_size for path in built)
