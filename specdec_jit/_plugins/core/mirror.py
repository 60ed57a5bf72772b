"""Lets the host see a few numbers of the device's, late but without ever waiting for them."""

from collections.abc import Callable

import torch


class Mirror:
    def __init__(self, source: Callable[[], torch.Tensor]) -> None:
        self._source, like = source, source()
        with torch.inference_mode(False):
            self._copy = torch.zeros(
                like.shape, dtype=like.dtype, device="cpu", pin_memory=like.is_cuda
            )
        self.values = self._copy.numpy()

    def refresh(self) -> None:
        """`values` changes once the device has finished its earlier work."""
        self._copy.copy_(self._source(), non_blocking=True)
