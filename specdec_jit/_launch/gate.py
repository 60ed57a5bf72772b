"""The one way from a caller's values to the kernels.

A kernel reads raw memory, and tvm-ffi hands it a tensor's address whatever that means. So a tensor
passes only if its memory holds its values. Dtypes, shapes, devices and overlaps are checked by the
kernels' exports.
"""

import numbers
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from .tracing import is_traced

FLOATS = (torch.float32, torch.float16, torch.bfloat16)

_PLAIN_TYPES = frozenset({type(None), bool, int, float})
_RAW_BITS = (torch.bits1x8, torch.bits2x4, torch.bits4x2, torch.bits8, torch.bits16)


class Flaw(str):
    """What `plain` has said of a value, so that it is not taken for a caller's string."""


def are_plain(values: Iterable[Any]) -> bool:
    """A quick test for ordinary calls. What it misses makes the export raise, and does no harm."""
    for value in values:
        if type(value) is Tensor:
            # The exports see missing memory as a null pointer, unless an offset is added to it.
            if value.is_neg() or (value.storage_offset() and not _has_memory(value)):
                return False
        elif type(value) not in _PLAIN_TYPES:
            return False
    return True


def plain(value: Any, is_written: bool) -> Any:
    """Return an equal value that a kernel can take, or else a string that says what this one is.

    The exports know their arguments' names, and put both in their error.
    """
    if isinstance(value, Tensor):
        if not is_written:
            value = _awaited(value)
        if flaw := _flaw_of(value):
            return flaw
        if not (value.is_cuda or value.is_cpu):
            return f"a tensor on {value.device}"
        if value.is_neg():
            return "a negated view, which cannot be written" if is_written else value.resolve_neg()
        return value
    return plain_object(number(value))


def plain_object(value: Any) -> Any:
    """`plain` for what is no torch tensor. Other libraries' arrays pass through DLPack."""
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        return "an int of more than 64 bits"
    value = number(value)
    if value is None or isinstance(value, (int, float, torch.SymInt, torch.SymFloat, Flaw)):
        return value
    if hasattr(value, "__dlpack__"):
        return value
    return f"{type(value).__name__}"  # torch.compile cannot pass the bare attribute on


def number(value: Any) -> Any:
    """Return Python's own number for a numpy scalar, and anything else as it is."""
    if value is None or isinstance(value, (int, Tensor)) or type(value) is float:
        return value
    if hasattr(value, "ndim") and value.ndim == 0:
        value = value.item()
    is_other_real = not isinstance(value, (int, float)) and isinstance(value, numbers.Real)
    return float(value) if is_other_real else value


def expect_tensor(argument: str, value: object) -> Tensor:
    """Return a tensor that torch can compute with, for Python code that does so before a launch."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{argument} must be a tensor, got {type(value).__name__}")
    if is_traced():
        return value
    value = _awaited(value)
    if flaw := _flaw_of(value):
        raise TypeError(f"{argument} must be a tensor, got {flaw}")
    return value.resolve_neg()


def expect_main(argument: str, value: Any) -> Tensor:
    """Return the tensor that decides where a call runs, fit to be measured and allocated beside."""
    is_dense = type(value) is Tensor and value.layout is torch.strided
    if not is_dense or value.is_nested or value.is_quantized:
        value = expect_tensor(argument, value)
    if not (value.is_cuda or value.is_cpu):
        raise ValueError(f"{argument} must be on a CPU or CUDA device, got {value.device}")
    return value


def expect_dtype(
    argument: str, value: Tensor, dtypes: Collection[torch.dtype], kind: str
) -> Tensor:
    value = expect_tensor(argument, value)
    if value.dtype not in dtypes:
        raise TypeError(f"{argument} must be {kind}, got {value.dtype}")
    return value


def expect_ids(argument: str, value: Tensor) -> Tensor:
    return expect_dtype(argument, value, (torch.int32, torch.int64), "int32 or int64")


def expect_logits(argument: str, value: Tensor) -> Tensor:
    return expect_dtype(argument, value, FLOATS, "float32, float16 or bfloat16")


def _awaited(tensor: Tensor) -> Tensor:
    """The result of a functional collective wraps the real tensor until it is first used."""
    wait = getattr(type(tensor), "trigger_wait", None)
    return wait(tensor) if wait else tensor


def _flaw_of(tensor: Tensor) -> str | None:
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return f"a {type(tensor).__name__}, whose values are not plain memory"
    if tensor.is_nested:
        return "a nested one, which is not dense"
    if tensor.layout is not torch.strided:
        return f"one of layout {tensor.layout}, which is not dense"
    if tensor.is_quantized or tensor.dtype in _RAW_BITS:
        return f"one of {tensor.dtype}, which holds no plain numbers"
    if tensor.numel() > 0 and not tensor.is_meta and not _has_memory(tensor):
        return "one with no memory: it was freed, or belongs to a torch.func transform"
    return None


def _has_memory(tensor: Tensor) -> bool:
    try:
        return tensor.untyped_storage().data_ptr() != 0
    except RuntimeError:
        return False
