"""Calls an export of the kernels with its fields by name."""

import enum
import functools
import operator
from collections.abc import Iterable
from itertools import compress
from typing import Any

import torch

from .._jit.errors import BuildError
from .._jit.ffi import tvm_ffi
from . import abi, recording
from .abi import Role
from .checks import flag
from .gate import are_plain, plain
from .libraries import Function, first_call, library, ready_exports
from .tracing import is_traced

Fields = dict[str, Any]

VETTED: Fields = {"the settings are vetted": None}
"""Among a call's fields, this says that its settings have passed the gate already."""

_CALLERS_INPUTS = Role.READ, Role.CONSTANT
_increment_versions = torch._C._increment_version
_is_tensor = torch.Tensor.__instancecheck__


class Pdl(enum.Enum):
    """Dependent launch beyond False and True."""

    START_EARLY = abi.members("Pdl")["start_early"]
    """The kernel may start early, but does not let the next one do so, as it would with True."""


def adapter_pdl(enable_pdl: bool | None = None) -> Any:
    """A peer's callers may count on finished outputs, so adapters release no kernel early."""
    return Pdl.START_EARLY if enable_pdl is None or flag("enable_pdl", enable_pdl) else False


def named(record: Any) -> Fields:
    """The fields of a named tuple. Unlike its `_asdict`, torch.compile can trace this."""
    return {name: getattr(record, name) for name in record._fields}


class _Layout:
    """What follows from the names that a call passes, so that it is worked out once."""

    def __init__(self, roles: dict[str, Role], names: tuple[str, ...]) -> None:
        self.places = tvm_ffi.Array([(*names, name).index(name) for name in roles])
        self._roles = [Role.OWN if name in VETTED else roles[name] for name in names]
        vetted = abi.SETTINGS if VETTED.keys() <= set(names) else ()
        self.are_written = [role is Role.WRITTEN for role in self._roles]
        self.inputs_to_check = [
            role in _CALLERS_INPUTS and name not in vetted
            for name, role in zip(names, self._roles, strict=True)
        ]
        self.all_to_check = list(map(operator.or_, self.inputs_to_check, self.are_written))

    def made_plain(self, values: Iterable[Any]) -> list[Any]:
        return [
            value if role in (Role.OWN, Role.MADE) else plain(value, role is Role.WRITTEN)
            for value, role in zip(values, self._roles, strict=True)
        ]


class Export:
    """A function of a module. The table of its name in kernels_src/abi lists its fields."""

    def __init__(self, module: str, name: str) -> None:
        self.module, self.name = module, name
        self._roles = roles = abi.fields_of(name)
        self._layouts: dict[tuple[str, ...], _Layout] = {}
        self.main = next(iter(roles))
        self.outputs = tuple(n for n, role in roles.items() if role in (Role.WRITTEN, Role.MADE))
        self.constants = tuple(n for n, role in roles.items() if role is Role.CONSTANT)

    def launch(
        self, fields: Fields, pdl: Any = False, writes_ours: bool = False, may_record: bool = True
    ) -> None:
        """Launch it on the device of its first field, or let torch record that.

        Args:
            writes_ours: the `Written` tensors are specdec_jit's own, so they need no checks.
            may_record: False once the recorded operator runs.
        """
        if type(pdl) is not bool:
            pdl = pdl.value if type(pdl) is Pdl else flag("enable_pdl", pdl)
        if may_record and is_traced():
            return recording.record(self, int(pdl), fields)
        values: Iterable[Any] = fields.values()
        main = fields[self.main]
        try:
            layout, function = self._layouts[(*fields,)], ready_exports[self, main.get_device()]
        except KeyError:
            layout, function = self._prepare(tuple(fields), main)
        checked = layout.inputs_to_check if writes_ours else layout.all_to_check
        if not are_plain(compress(values, checked)):
            values = layout.made_plain(values)
        try:
            missing = function(layout.places, pdl, *values)
        except BuildError:
            raise
        except Exception:
            # tvm-ffi does not say which value it could not convert, but the export does.
            described = layout.made_plain(fields.values())
            if isinstance(values, list) or all(map(operator.is_, described, values)):
                raise
            values = described
            missing = function(layout.places, pdl, *values)
        while missing is not None:
            library(self.module, main.device).supply(missing)
            missing = function(layout.places, pdl, *values)
        if not writes_ours:
            _increment_versions(filter(_is_tensor, compress(values, layout.are_written)))

    def _prepare(self, names: tuple[str, ...], main: torch.Tensor) -> tuple[_Layout, Function]:
        layout = self._layouts.setdefault(names, _Layout(self._roles, names))
        stand_in = functools.partial(first_call, self, main)
        return layout, ready_exports.get((self, main.get_device()), stand_in)


_export_named = functools.cache(Export)


@recording.implement
def _launch_recorded(module: str, name: str, pdl: int, fields: Fields) -> None:
    _export_named(module, name).launch(fields, Pdl(pdl) if pdl > 1 else pdl, may_record=False)
