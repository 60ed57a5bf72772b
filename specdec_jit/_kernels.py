"""The compiled modules of this package, and the way from a tensor to the one for its device."""

from pathlib import Path
from typing import Any

import torch

from ._jit.errors import BuildError
from ._jit.loader import load
from ._jit.spec import CPU, Module, Target

_PACKAGE = Path(__file__).resolve().parent
# A wheel holds the sources inside the package, and a checkout beside it.
SOURCES = _PACKAGE / "kernels_src"
if not SOURCES.is_dir():
    SOURCES = _PACKAGE.parent / "kernels_src"


def _module(name: str, folder: str, *cuda: str, cpu: str | None = None) -> Module:
    bind, units = f"{folder}/bind.cc", (f"{folder}/{unit}.cu" for unit in cuda or ["cuda"])
    return Module(name, SOURCES, (bind, f"{cpu or folder}/cpu.cc"), (bind, *units))


# A "_q" module has the same exports, for calls with a draft distribution. A drafter needs only one
# of the two, and so waits for half the compile.
MODULES = {
    module.name: module
    for module in (
        _module("chain", "ops/verify", "chain", "chain_extras"),
        _module("chain_q", "ops/verify", "chain_q", "chain_q_filters"),
        _module("tree", "ops/verify", "tree", "tree_extras"),
        _module("tree_q", "ops/verify", "tree_q"),
        _module("draft", "ops/draft", cpu="ops/verify"),
        _module("from_probs", "ops/from_probs"),
        _module("tree_utils", "ops/tree_utils"),
        _module("softmax", "ops/softmax"),
        _module("adapters", "engines/adapters"),
        _module("vllm", "engines/vllm", "fixed", "cuda"),
        _module("vllm_q", "engines/vllm", "sampled", "cuda"),
    )
}

# By name and device index, which is -1 for the CPU. An int is quicker to look up than a device.
_loaded: dict[tuple[str, int], Any] = {}


def target_of(device: torch.device) -> Target:
    if device.type == "cpu":
        return CPU
    if torch.version.hip:
        raise BuildError("specdec_jit needs an NVIDIA GPU, but this torch is built for ROCm")
    major, minor = torch.cuda.get_device_capability(device)
    return Target(major * 10 + minor)


def kernels(module: str, beside: torch.Tensor) -> Any:
    """Return the functions of `module` for the device that holds this tensor."""
    key = module, beside.get_device()
    try:
        return _loaded[key]
    except KeyError:
        pass
    _loaded[key] = loaded = load(MODULES[module], target_of(beside.device))
    return loaded
