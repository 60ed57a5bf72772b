"""The memory of a `TokenHistory`, which is all that a `Sampling` needs of one."""

from typing import Any

import torch

from .._launch import abi

_TILE, _WORDS = abi.constant("kTileSize"), abi.constant("kTileHistoryBytes") // 4


class HistoryTable:
    _table: torch.Tensor
    _size: int  # of the vocabulary


def uninitialised_table(slots: int, size: int, device: Any) -> torch.Tensor:
    return torch.empty(slots, -(-size // _TILE), _WORDS, dtype=torch.int32, device=device)


def history_fields(history: HistoryTable) -> dict[str, Any]:
    if not isinstance(history, HistoryTable):
        name = type(history).__name__
        raise TypeError(f"history must be a specdec_jit.TokenHistory, got {name}")
    return {"history": history._table, "history_size": history._size}
