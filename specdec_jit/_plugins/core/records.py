"""A record for each request slot, which one copy takes from the host to the device."""

import numpy as np
import torch
from torch import Tensor


def table_of(records: np.ndarray, device: torch.device) -> tuple[Tensor, dict[str, Tensor]]:
    """Return room for their bytes, and a view of it for each field."""
    table = torch.zeros(len(records), records.itemsize, dtype=torch.uint8, device=device)

    def column(dtype: np.dtype, start: int) -> Tensor:
        cells = table[:, start : start + dtype.itemsize]
        return cells.view(getattr(torch, dtype.base.name)).squeeze(1)

    return table, {name: column(*place[:2]) for name, place in (records.dtype.fields or {}).items()}
