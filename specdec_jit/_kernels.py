"""The way from an op and a tensor to the function that launches it on that tensor's device."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ._jit.errors import BuildError
from ._jit.loader import Loader
from ._jit.spec import CPU, Target
from ._modules import MODULES, SOURCES, VARIANTS
from ._variants import Supplier, waiting_for_compilers

# It returns None once it has launched, or else the number of the variant that it lacks.
Export = Callable[..., int | None]

# By module, function and device index, which is -1 for the CPU. An int is quicker to look up than
# a device. An export is entered here once its first call has been made.
ready_exports: dict[tuple[str, str, int], Export] = {}


def target_of(device: torch.device) -> Target:
    if device.type == "cpu":
        return CPU
    if torch.version.hip:
        raise BuildError("specdec_jit needs an NVIDIA GPU, but this torch is built for ROCm")
    major, minor = torch.cuda.get_device_capability(device)
    return Target(major * 10 + minor)


class Library:
    """A module that has been loaded for one target."""

    def __init__(self, module: str, target: Target) -> None:
        loader, self._is_cpu = Loader(SOURCES, target), target == CPU
        has_variants = module in VARIANTS and not self._is_cpu
        self._supplier = Supplier(VARIANTS[module], loader) if has_variants else None
        self.exports: Any = loader.load(MODULES[module])

    def export(self, function: str) -> Export:
        export, set_threads = getattr(self.exports, function), self.exports.set_threads

        def on_torchs_threads(*values: Any) -> int | None:
            set_threads(torch.get_num_threads())
            return export(*values)

        return on_torchs_threads if self._is_cpu else export

    def supply(self, variant: int) -> None:
        assert self._supplier is not None
        self._supplier.supply(self.exports, variant)

    def finish_loading(self) -> None:
        """Wait until the library can serve any call without a compiler."""
        try:
            if self._supplier is not None:
                self._supplier.await_generals()
        except BuildError:
            _library_for.cache_clear()  # so that the next call tries again
            raise


_library_for = functools.cache(Library)


def library(module: str, device: torch.device) -> Library:
    return _library_for(module, target_of(device))


def first_call(module: str, function: str, beside: torch.Tensor, *values: Any) -> None:
    """Stand in for an export that is not ready. This is the one call that may wait."""
    loaded = library(module, beside.device)
    export = loaded.export(function)
    with waiting_for_compilers():
        if (missing := export(*values)) is not None:
            loaded.supply(missing)
        loaded.finish_loading()
        while missing is not None and (missing := export(*values)) is not None:
            loaded.supply(missing)
    ready_exports[module, function, beside.get_device()] = export
