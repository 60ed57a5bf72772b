"""What a plugin says to its engine's user, and how it tells that the engine is one it knows."""

import inspect
import logging
from collections.abc import Mapping
from pkgutil import resolve_name

from .. import __version__


class Unsupported(Exception):
    """The reason why a plugin leaves an engine alone."""


class Engine:
    """Under the engine's own logger, messages get its format, level and destination."""

    def __init__(self, name: str, written_for: str) -> None:
        self._name, self._written_for = name, written_for
        self.log = logging.getLogger(f"{name.lower()}.specdec_jit")

    def announce(self, work: str) -> None:
        self.log.info("specdec_jit %s is active: it %s.", __version__, work)

    def decline(self, reason: object) -> None:
        self.log.warning(
            "specdec_jit is NOT active, and %s's own sampler runs: %s.", self._name, reason
        )

    def differs(self, detail: str) -> Unsupported:
        name = self._name
        return Unsupported(
            f"this {name}'s sampler differs from that of {name} {self._written_for} ({detail})"
        )

    def check_signatures(self, parameters: Mapping[str, str]) -> None:
        """Each key is a "module:name", and its value has the names of that thing's parameters."""
        for name, expected in parameters.items():
            # msgspec cannot give the signature of a struct whose types are not imported.
            thing = resolve_name(name)
            found = [
                *(getattr(thing, "__struct_fields__", ()) or inspect.signature(thing).parameters)
            ]
            if found != expected.split():
                raise self.differs(f"{name.partition(':')[2]} takes {', '.join(found)}")
