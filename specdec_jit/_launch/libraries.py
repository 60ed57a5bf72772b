"""The way from an op and a tensor to the function that launches it on that tensor's device."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from .._jit.errors import BuildError
from .._jit.loader import Loader
from .._jit.spec import CPU, Target
from .abi import SOURCES
from .modules import MODULES, VARIANTS
from .supplier import Supplier, waiting_for_compilers

if TYPE_CHECKING:
    from .export import Export

# It returns None once it has launched, or else the number of the variant that it lacks.
Function = Callable[..., int | None]

# By export and device index, which is -1 for the CPU. An int is quicker to look up than a device.
# An export is entered here once its first call has been made.
ready_exports: dict[tuple["Export", int], Function] = {}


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

    def function(self, name: str) -> Function:
        function, set_threads = getattr(self.exports, name), self.exports.set_threads

        def on_torchs_threads(*values: Any) -> int | None:
            set_threads(torch.get_num_threads())
            return function(*values)

        return on_torchs_threads if self._is_cpu else function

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


def first_call(export: "Export", beside: torch.Tensor, *values: Any) -> None:
    """Stand in for an export that is not ready. This is the one call that may wait."""
    loaded = library(export.module, beside.device)
    function = loaded.function(export.name)
    with waiting_for_compilers():
        if (missing := function(*values)) is not None:
            loaded.supply(missing)
        loaded.finish_loading()
        while missing is not None and (missing := function(*values)) is not None:
            loaded.supply(missing)
    ready_exports[export, beside.get_device()] = function
