"""The one registered operator, through which a launch goes while torch records a graph."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from .gate import Flaw, number, plain_object

if TYPE_CHECKING:
    from .export import Export, Fields

# The operator takes a list for each kind of value: tensors read and written, ints, floats, bools,
# and the gate's descriptions. Its `names` are the fields', each after the letter of its list.
_KINDS = "rwifbd"

_library = torch.library.Library("specdec_jit", "DEF")
_library.define(
    "launch(str export, int pdl, str names, Tensor[] read, Tensor(a!)[] written,"
    " SymInt[] ints, float[] floats, bool[] flags, str[] flaws) -> ()"
)
torch.library.register_fake("specdec_jit::launch", lambda *arguments: None, lib=_library)


def record(export: "Export", pdl: int, fields: "Fields") -> None:
    from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

    for name in export.constants:
        if isinstance(constant := number(fields.get(name)), (float, torch.SymFloat)):
            guard_scalar(constant)
    lists: dict[str, list[Any]] = {kind: [] for kind in _KINDS}
    names = ""
    for name, value in fields.items():
        if value is None:
            continue
        if not isinstance(value, torch.Tensor):
            value = plain_object(value)
        # An operator's floats are constants of the graph, so one that varies travels as a tensor.
        if isinstance(value, (float, torch.SymFloat)) and not has_static_value(value):
            value = fields[export.main].new_ones((), dtype=torch.float64) * value
        kind = _kind(value, is_output=name in export.outputs)
        names += f"{kind}{name} "
        lists[kind].append(value)
    path = f"{export.module}.{export.name}"
    torch.ops.specdec_jit.launch(path, pdl, names, *(lists[kind] for kind in _KINDS))


def _kind(value: Any, is_output: bool) -> str:
    if isinstance(value, torch.Tensor):
        return "w" if is_output else "r"
    if isinstance(value, str):
        return "d"
    return "b" if isinstance(value, bool) else "f" if isinstance(value, float) else "i"


def implement(call: Callable[[str, str, int, "Fields"], None]) -> None:
    """Have the operator run `call` with the module, the export's name, the `Pdl` and the fields."""

    def run(path: str, pdl: int, names: str, *lists: list[Any]) -> None:
        *others, flaws = lists
        queues = dict(zip(_KINDS, map(iter, (*others, map(Flaw, flaws))), strict=True))
        module, name = path.split(".")
        call(module, name, pdl, {word[1:]: next(queues[word[0]]) for word in names.split()})

    _library.impl("launch", run, "CompositeExplicitAutograd")
