"""The checks that have to come before outputs are allocated. The kernels' exports do the rest."""

from collections.abc import Mapping
from typing import Any

import torch

from . import abi
from .gate import expect_main, expect_tensor, number

MAX_VOCABULARY: int = abi.constant("kMaxVocabulary")
MAX_NODES: int = abi.constant("kMaxNodes")
MAX_ROWS: int = abi.constant("kMaxRequests")


def expect_vocabulary(argument: str, rows: torch.Tensor) -> int:
    """Return the length of the rows."""
    if not (shape := rows.shape) or not 1 <= shape[-1] <= MAX_VOCABULARY:
        raise ValueError(
            f"{argument} must have shape [..., V] with a vocabulary size V from 1 to"
            f" {MAX_VOCABULARY}, got {list(shape)}"
        )
    return shape[-1]


def expect_vocabulary_size(size: Any) -> int:
    if not 1 <= (size := expect_int("vocabulary_size", size)) <= MAX_VOCABULARY:
        raise ValueError(f"vocabulary_size must be from 1 to {MAX_VOCABULARY}, got {size}")
    return size


def expect_rows(argument: str, count: int) -> None:
    if count > MAX_ROWS:
        raise ValueError(f"{argument} has more than {MAX_ROWS} rows")


def expect_drafts(argument: str, drafts: torch.Tensor, with_root: bool) -> tuple[int, int]:
    """Return the number of requests in a tensor of tokens, and of nodes with their root."""
    shape = expect_main(argument, drafts).shape
    if len(shape) != 2 or not 1 <= (nodes := shape[1] + int(not with_root)) <= MAX_NODES:
        chain, tree = f"K at most {MAX_NODES - 1}", f"N from 1 to {MAX_NODES}"
        wanted = f"[B, N] with {tree}" if with_root else f"[B, K] with {chain}"
        raise ValueError(f"{argument} must have shape {wanted}, got {list(shape)}")
    expect_rows(argument, requests := shape[0])
    return requests, nodes


def scalar(argument: str, value: Any) -> Any:
    """Return Python's own number for an argument that Python code itself has to look at."""
    if isinstance(value, torch.Tensor):
        return expect_tensor(argument, value).item()
    return number(value)


def flag(argument: str, value: Any) -> bool:
    return value if type(value) is bool else bool(scalar(argument, value))


def expect_int(argument: str, value: Any) -> Any:
    value = scalar(argument, value)
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
        raise TypeError(f"{argument} must be an int, got {type(value).__name__}")
    return value


def choice(argument: str, value: object, options: Mapping[str, int]) -> int:
    if isinstance(value, str) and value in options:
        return options[value]
    got = repr(value) if value is None or isinstance(value, str) else type(value).__name__
    raise ValueError(f"{argument} must be one of {tuple(options)}, got {got}")


def refuse(**used: Any) -> None:
    """Name the first of a peer's options that is in use and cannot be honoured."""
    for option, is_used in used.items():
        if flag(option, is_used):
            raise ValueError(f"{option} is not supported by specdec_jit")
