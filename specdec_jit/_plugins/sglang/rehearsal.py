"""The stages of start-up that depend on the release, without a model."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from _specdec_jit_plugins import SWITCH

from . import hooks, port

ENGINE, ENTRY_POINTS = port.SGLANG, "sglang.srt.plugins"
check_names, is_allowed = port.Release, port.is_allowed


@contextmanager
def made_up_server(
    dtype: torch.dtype, size: int, device: torch.device
) -> Iterator[Callable[[], object]]:
    """Yield a function that raises whatever would make the plugin decline this server.

    The dtype does not matter, as SGLang's own verification always gets float32.
    """
    os.environ[SWITCH] = "1"
    with port.made_up_scheduler(size, device) as scheduler:
        plugin = hooks.register()
        assert plugin is not None, "its hooks could not be registered"
        yield lambda: hooks.prepare(plugin, port.Server(scheduler))
