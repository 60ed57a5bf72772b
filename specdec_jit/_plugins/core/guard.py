"""Checks an engine for what a plugin needs of it, and finds what the plugin does not know.

A plugin would silently ignore a sampling feature that a later release adds. Such a feature needs an
argument, a field or some state. These may exist, but count as harmless only at their defaults.
Names are given as one string, with spaces between them.
"""

import copy
import dataclasses
import inspect
import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from .engine import Unsupported

_REQUIRED = inspect.Parameter.empty


def defaults_of(thing: Any) -> dict[str, Any]:
    """The fields of a record's class, or the parameters of a function, each with its default."""
    if names := getattr(thing, "__struct_fields__", None):
        # msgspec cannot give the signature of a struct whose types are not imported.
        defaults = [getattr(x, "factory", lambda x=x: x)() for x in thing.__struct_defaults__]
        defaults = [_REQUIRED if repr(x) == "NODEFAULT" else x for x in defaults]
        return dict(zip(names, [_REQUIRED] * (len(names) - len(defaults)) + defaults, strict=True))
    parameters = inspect.signature(thing).parameters.values()
    named = (p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
    made = {own.name: own.default_factory() for own in fields if callable(own.default_factory)}
    return {p.name: p.default for p in named} | made


def expect_names(thing: Any, names: str) -> None:
    """Check that a class or a function has these fields, attributes or parameters."""
    found = defaults_of(thing)
    if missing := [name for name in names.split() if not (name in found or hasattr(thing, name))]:
        raise Unsupported(f"{thing.__qualname__} lacks {', '.join(missing)}")


def expect_positions(function: Any, names: str) -> None:
    """Check that a call binds which gives these parameters by their positions."""
    by_name(function, names)
    expect_first(function, names)


def expect_first(function: Any, names: str) -> None:
    """Check that these are its first parameters, for a wrapper that hands on all others."""
    if [*defaults_of(function)][: len(names.split())] != names.split():
        raise Unsupported(f"{function.__qualname__} takes its parameters in another order")


def by_name(function: Any, names: str) -> Callable[..., Any]:
    """Check that a call with these keywords binds, and return one that takes them in this order."""
    keywords = names.split()
    try:
        inspect.signature(function).bind(**dict.fromkeys(keywords))
    except TypeError as error:
        raise Unsupported(f"a call of {function.__qualname__} fails: {error}") from None
    return lambda *values: function(**dict(zip(keywords, values, strict=True)))


class Unknowns:
    """The fields or parameters that a plugin does not know. A step that uses one goes to stock."""

    def __init__(self, log: logging.Logger, owner: str, defaults: Mapping[str, Any]) -> None:
        if required := [name for name, default in defaults.items() if default is _REQUIRED]:
            raise Unsupported(f"{owner} needs {', '.join(required)}")
        self.defaults, self._owner, self._log = defaults, owner, log
        self._reported: set[str] = set()

    @classmethod
    def of(cls, log: logging.Logger, thing: Any, known: str, plain: Any = None) -> "Unknowns":
        """`plain` is an instance at its defaults, for a class that works out some of its fields."""
        others = {name: x for name, x in defaults_of(thing).items() if name not in known.split()}
        if plain is not None:
            others = {name: getattr(plain, name) for name in others}
        return cls(log, thing.__qualname__, others)

    def are_set_in(self, record: Any) -> bool:
        return bool(self.defaults) and self._are_used(
            (name, getattr(record, name, default)) for name, default in self.defaults.items()
        )

    def _are_used(self, values: Iterable[tuple[str, Any]]) -> bool:
        used = {name for name, x in values if not is_same(x, self.defaults.get(name, _REQUIRED))}
        for name in used - self._reported:
            self._log.warning(
                "specdec_jit does not know `%s` of %s, so the engine's own sampler serves each "
                "step that uses it. A later specdec_jit may know it.",
                *(name, self._owner),
            )
        self._reported |= used
        return bool(used)


class Parameters(Unknowns):
    """Of a function for which a hook stands in."""

    def __init__(self, log: logging.Logger, function: Any, needed: str, others: str = "") -> None:
        """The hook reads the `needed` ones. It knows the `others`, which the function may lack."""
        expect_names(function, needed)
        self._all, self._known = defaults_of(function), {*needed.split(), *others.split()}
        unknown = {name: x for name, x in self._all.items() if name not in self._known}
        super().__init__(log, function.__qualname__, unknown)

    def bind(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
        """Return a call's arguments by name, with the defaults of the others."""
        names = self._all if len(args) <= len(self._all) else [*self._all, "*args"]
        return self._all | dict(zip(names, args, strict=False)) | keywords

    def read(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any] | None:
        """The same, or None if the call uses a parameter that is not known."""
        given = self.bind(args, keywords)
        if len(given) == len(self._all) and not self.defaults:
            return given
        unknown = ((name, x) for name, x in given.items() if name not in self._known)
        return None if self._are_used(unknown) else given


class Reads(Unknowns):
    """For a record that is mostly about other things. Only the fields that a trial reads count."""

    def __init__(self, log: logging.Logger, record: Any) -> None:
        super().__init__(log, record.__qualname__, {})
        self._all = defaults_of(record)

    def stand_in(self, **known: Any) -> Any:
        """Return a record with these fields, which notes each other one that is read."""

        def read(_: Any, name: str) -> Any:
            if self._all.get(name, _REQUIRED) is _REQUIRED:
                raise AttributeError(f"the sampler reads {self._owner}.{name}")
            self.defaults = {**self.defaults, name: self._all[name]}
            return self._all[name]

        return type("StandIn", (SimpleNamespace,), {"__getattr__": read})(**known)


def expect_plain_state(
    parts: Mapping[str, Any], known: Mapping[str, str], plain: Callable[[], Mapping[str, Any]]
) -> None:
    """Check each unknown attribute of these objects against `plain()`, their default counterparts.

    It may also be another name for a known one. If the counterpart lacks it, it has to be off.
    """
    for key, part in parts.items():
        state, names = vars(part), known[key].split()
        shared = {id(x) for name, x in state.items() if name in names and not _is_scalar(x)}
        for name, value in state.items():
            if name in names or id(value) in shared:
                continue
            is_plain = _is_scalar(value) and not value
            if name in (others := vars(plain()[key])):
                twins = {(id(parts[own]), id(plain()[own])) for own in parts}
                is_plain = is_same(value, others[name], twins)
            if not is_plain:
                raise Unsupported(
                    f"it does not know {type(part).__name__}.{name}, which is not at its default",
                    "Upgrade specdec_jit, or start without the option that sets this attribute",
                )


def at_defaults(config: Any, kept: Collection[str]) -> Any:
    """Copy a tree of dataclasses, and reset each option whose default is a scalar."""
    plain = copy.copy(config)
    for field in dataclasses.fields(config):
        value = getattr(config, field.name, None)
        default = getattr(field.default, "default", field.default)  # pydantic wraps it
        if field.name in kept:
            continue
        if dataclasses.is_dataclass(value) and not inspect.isclass(value):
            vars(plain)[field.name] = at_defaults(value, kept)
        elif _is_scalar(default) and _is_scalar(value):
            vars(plain)[field.name] = default
    return plain


def is_same(a: Any, b: Any, assumed: set[tuple[int, int]] | None = None) -> bool:
    """Compare two values in depth. `assumed` has the ids of the pairs that need no look."""
    assumed = set() if assumed is None else assumed
    if a is b or (id(a), id(b)) in assumed:
        return True
    if _is_scalar(a) and _is_scalar(b):
        return bool(a == b)
    if type(a) is not type(b):
        return False
    if isinstance(a, torch.Tensor):
        return a.device == b.device and torch.equal(a, b)
    if isinstance(a, np.ndarray):
        return np.array_equal(a, b)
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(is_same(a[key], b[key], assumed) for key in a)
    if isinstance(a, (list, tuple)):
        return len(a) == len(b) and all(is_same(*pair, assumed) for pair in zip(a, b, strict=True))
    if inspect.isfunction(a) or inspect.ismethod(a):
        return bool(getattr(a, "__func__", a).__code__ is getattr(b, "__func__", b).__code__)
    if inspect.isclass(a) or not hasattr(a, "__dict__"):
        return bool(a == b)
    # A configuration that an object merely keeps says nothing. `trial` finds what it makes of it.
    is_config = dataclasses.is_dataclass(a) and type(a).__name__.endswith("Config")
    assumed.add((id(a), id(b)))
    return is_config or is_same(vars(a), vars(b), assumed)


def _is_scalar(value: Any) -> bool:
    return value is None or isinstance(value, (bool, int, float, str))
