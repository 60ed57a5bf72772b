import os
from types import SimpleNamespace

import hypothesis
import pytest
import torch

import tiny
from helpers import ROOT, unload_kernels
from specdec_jit import warm_up
from specdec_jit._jit import errors, toolchain

os.environ.setdefault("SPECDEC_JIT_CACHE_DIR", str(ROOT / ".pytest_cache" / "kernels"))

# Each worker of pytest-xdist gets its share of the cores, as torch's threads spin while they wait.
WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
torch.set_num_threads(max(torch.get_num_threads() // WORKERS, 1))
os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())  # for subprocesses

# scripts/test_engine.sh runs these, each in a process and an environment of its own.
collect_ignore = ["plugins/sglang_engine", "plugins/vllm_engine"]

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on each backend, with new tensors made on that device."""
    with torch.device(request.param):
        yield torch.device(request.param)


@pytest.fixture
def cuda():
    with torch.device("cuda"):
        yield torch.device("cuda", torch.cuda.current_device())


@pytest.fixture
def alone():
    if "PYTEST_XDIST_WORKER" in os.environ:
        pytest.skip("needs the whole GPU's memory to itself")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _tuned_kernels():
    with warm_up():
        yield


@pytest.fixture
def unload():
    """A function after which kernels are loaded anew. They are after the test, too."""
    yield unload_kernels
    unload_kernels()


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The sources of a tiny module, a cache that does not exist yet, and a watched compiler."""
    sources, compiler = tiny.write_sources(tmp_path / "src"), tiny.Compiler(tmp_path / "bin")
    cache = tmp_path / "not" / "yet"
    monkeypatch.setenv("SPECDEC_JIT_CACHE_DIR", str(cache))
    monkeypatch.setenv("CXX", str(compiler.path))
    monkeypatch.delenv("SPECDEC_JIT_NO_COMPILE", raising=False)
    return SimpleNamespace(sources=sources, cache=cache, compiler=compiler)


@pytest.fixture
def nvcc():
    try:
        return toolchain.find_nvcc()
    except errors.BuildError as error:
        pytest.skip(str(error))
