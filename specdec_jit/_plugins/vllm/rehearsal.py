"""The stages of start-up that depend on the release, without a model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from ..._ops.drafter_heads import Heads
from . import port, trial
from .sampler import Plugin

ENGINE, ENTRY_POINTS = port.VLLM, "vllm.general_plugins"
check_names, is_allowed = port.check_names, port.is_allowed


@contextmanager
def made_up_server(
    dtype: torch.dtype, size: int, device: torch.device
) -> Iterator[Callable[[], None]]:
    """Yield a function that raises whatever would make the plugin decline this server."""
    runner = port.made_up_runner(dtype, size, device)
    yield lambda: trial.compare(
        Plugin(port.Samplers(runner), None, None, Heads(ENGINE.log, 0)), False
    )
