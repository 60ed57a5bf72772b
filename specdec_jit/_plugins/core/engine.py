"""Which release of an engine is installed, and what a plugin says to that engine's user."""

import hashlib
import inspect
import logging
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from _specdec_jit_plugins import SWITCH, mode

from ... import __version__

UNSET = f"Unset {SWITCH} for this server"  # the remedy where the plugin has nothing to do


def is_installed(package: str) -> bool:
    """A mere folder of that name, such as a clone in the working directory, does not count."""
    spec = find_spec(package)
    return spec is not None and spec.origin is not None


class Unsupported(Exception):
    """The reason why a plugin leaves an engine alone. With no remedy, the release is the cause."""

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(reason)
        self.remedy = remedy


class Engine:
    """Under the engine's own logger, messages get its format, level and destination."""

    def __init__(self, name: str, tested: Mapping[str, str], modules: Sequence[str]) -> None:
        """`tested` has the fingerprint of each tested release, from the oldest to the newest.

        `modules` are those that hold the rules for which the plugin stands in.
        """
        self.name, self.tested, self._modules = name, tested, modules
        self.log = logging.getLogger(f"{name.lower()}.specdec_jit")

    @property
    def version(self) -> str:
        return getattr(sys.modules.get(self.name.lower()), "__version__", "of unknown version")

    def load(self) -> list[ModuleType]:
        return [*map(import_module, self._modules)]

    def is_tested(self) -> bool:
        """A fork or a patch may change the rules and keep the version."""
        expected = self.tested.get(self.version.partition("+")[0])
        return expected is not None and expected == self.fingerprint() and not self._is_patched()

    def fingerprint(self) -> str:
        return hashlib.sha256(self._source().encode()).hexdigest()[:16]

    def _source(self) -> str:
        return "".join(map(inspect.getsource, self.load()))

    def _is_patched(self) -> bool:
        """Whether the modules hold a function from a package that their source never imports."""
        imported = re.findall(r"^ *(?:from|import) (\w+)", self._source(), re.MULTILINE)
        found: set[str] = set()
        for module in self.load():
            # Triton's interpreter adds functions under names that the module never uses.
            used = vars(module).keys() & re.findall(r"\w+", inspect.getsource(module))
            found.update(_packages_of((vars(module)[name] for name in used), module.__name__))
        return not found <= {*imported, *sys.stdlib_module_names}

    def announce(self, work: str) -> None:
        self.log.info("specdec_jit %s is active: it %s.", __version__, work)

    def explain(self, error: Exception) -> str:
        """Return why the plugin declines, and the remedy."""
        if isinstance(error, Unsupported) and error.remedy:
            return f"{error}. {error.remedy}"
        self.log.debug("specdec_jit's check has failed here:", exc_info=error)
        detail = error if isinstance(error, Unsupported) else repr(error)
        return (
            f"its sampler differs from those that specdec_jit knows ({detail}). Upgrade "
            f"specdec_jit, or install one of the tested releases: {', '.join(self.tested)}"
        )

    def decline(self, explanation: str) -> None:
        """Raises `RuntimeError`, which ends start-up, if the plugin is required."""
        if mode() == "require":
            raise RuntimeError(
                f"{SWITCH} is require, but specdec_jit {__version__} cannot serve {self.name} "
                f"{self.version}: {explanation}."
            )
        self.log.warning(
            "specdec_jit %s is NOT active in %s %s, whose own sampler runs: %s.",
            *(__version__, self.name, self.version, explanation),
        )


def _packages_of(values: Iterable[Any], module: str) -> Iterator[str]:
    """Where the code of these functions comes from, and that of the module's own classes."""
    for value in values:
        while type(value).__module__.startswith("triton") and hasattr(value, "fn"):
            value = value.fn
        if inspect.isclass(value) and value.__module__ == module:
            yield from _packages_of(vars(value).values(), module)
        elif inspect.isfunction(value):
            yield value.__globals__.get("__name__", "").partition(".")[0]
