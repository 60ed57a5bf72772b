"""Calls a kernel: directly, or through one registered operator while torch records a graph."""

import enum
import operator
from functools import partial
from typing import Any

import torch

from ._checks import flag
from ._gate import Flaw, are_plain, number, plain, plain_object
from ._jit.errors import BuildError
from ._kernels import first_call, library, ready_exports
from ._tracing import is_traced

Values = tuple[Any, ...]

_increment_versions = torch._C._increment_version
_is_tensor = torch.Tensor.__instancecheck__


class Pdl(enum.Enum):
    """Dependent launch beyond False and True. It mirrors `Pdl` in core/launch.h."""

    START_EARLY = 2
    """The kernel may start early, but does not let the next one do so, as it would with True."""


def adapter_pdl(enable_pdl: bool | None = None) -> Any:
    """A peer's callers may count on finished outputs, so adapters release no kernel early."""
    return Pdl.START_EARLY if enable_pdl is None or flag("enable_pdl", enable_pdl) else False


def launch(
    module: str,
    function: str,
    inputs: Values,
    outputs: Values,
    are_ours: bool,
    pdl: Any = False,
    constants: Values = (),
    may_record: bool = True,
) -> None:
    """Call an export on the device of the first input.

    Args:
        outputs: the tensors that it writes. Any may be None, or left off the end.
        are_ours: specdec_jit has made all the outputs itself, which spares them the checks.
        constants: those of the inputs that are floats, and for which it cannot take a tensor.
        may_record: False once the recorded operator runs.
    """
    if type(pdl) is not bool:
        pdl = pdl.value if type(pdl) is Pdl else flag("enable_pdl", pdl)
    if may_record and is_traced():
        return _record(module, function, pdl, inputs, outputs, constants)
    main, values = inputs[0], (pdl, *inputs, *outputs)
    export = ready_exports.get((module, function, main.get_device()))
    if export is None:
        export = partial(first_call, module, function, main)
    if not are_plain(inputs if are_ours else values):
        values = pdl, *_made_plain(inputs, outputs)
    try:
        missing = export(*values)
    except BuildError:
        raise
    except Exception:
        # tvm-ffi does not say which value it could not convert, but the export does.
        described = pdl, *_made_plain(inputs, outputs)
        if all(map(operator.is_, described, values)):
            raise
        values = described
        missing = export(*values)
    while missing is not None:
        library(module, main.device).supply(missing)
        missing = export(*values)
    if not are_ours:
        _increment_versions(filter(_is_tensor, outputs))


def _made_plain(inputs: Values, outputs: Values) -> list[Any]:
    return [plain(value, False) for value in inputs] + [plain(value, True) for value in outputs]


# The operator takes a list for each kind of value, and a letter per value to restore their order:
# tensors read and written, ints, floats, bools, the gate's descriptions, and None.
_KINDS = "rwifbdn"


def _record(
    module: str, function: str, pdl: int, inputs: Values, outputs: Values, constants: Values
) -> None:
    from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

    for constant in map(number, constants):
        if isinstance(constant, (float, torch.SymFloat)):
            guard_scalar(constant)
    lists: dict[str, list[Any]] = {kind: [] for kind in _KINDS}
    kinds = ""
    for place, value in enumerate((int(pdl), *inputs, *outputs)):
        if not isinstance(value, torch.Tensor):
            value = plain_object(value)
        # An operator's floats are constants of the graph, so one that varies travels as a tensor.
        if isinstance(value, (float, torch.SymFloat)) and not has_static_value(value):
            value = inputs[0].new_ones((), dtype=torch.float64) * value
        kinds += _kind(value, is_output=place > len(inputs))
        lists[kinds[-1]].append(value)
    torch.ops.specdec_jit.launch(module, function, kinds, *(lists[kind] for kind in _KINDS[:-1]))


def _kind(value: Any, is_output: bool) -> str:
    if isinstance(value, torch.Tensor):
        return "w" if is_output else "r"
    if value is None:
        return "n"
    if isinstance(value, str):
        return "d"
    return "b" if isinstance(value, bool) else "f" if isinstance(value, float) else "i"


def _operator(module: str, function: str, kinds: str, *lists: list[Any]) -> None:
    *others, flaws = lists
    every_kind = *others, list(map(Flaw, flaws)), [None] * len(kinds)
    queues = dict(zip(_KINDS, map(iter, every_kind), strict=True))
    pdl, *values = (next(queues[kind]) for kind in kinds)
    count = len(kinds[1:].partition("w")[0])
    inputs, outputs = tuple(values[:count]), tuple(values[count:])
    launch(module, function, inputs, outputs, False, Pdl(pdl) if pdl > 1 else pdl, may_record=False)


_library = torch.library.Library("specdec_jit", "DEF")
_library.define(
    "launch(str module, str function, str kinds, Tensor[] read, Tensor(a!)[] written,"
    " SymInt[] ints, float[] floats, bool[] flags, str[] flaws) -> ()"
)
_library.impl("launch", _operator, "CompositeExplicitAutograd")
torch.library.register_fake("specdec_jit::launch", lambda *arguments: None, lib=_library)
