"""Registers the plugin's hooks, and checks in each scheduler that they have applied."""

import functools
from typing import Any

from ..engine import Unsupported
from . import SGLANG, support


@functools.cache
def register() -> Any:
    """Return the plugin, or None if it has declined. SGLang applies the hooks afterwards."""
    try:
        support.check_release()
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        from .accepts import Plugin
    except (ImportError, AttributeError) as error:
        return SGLANG.decline(SGLANG.differs(str(error)))
    except Unsupported as reason:
        return SGLANG.decline(reason)

    plugin = Plugin()

    def start(_: None, scheduler: Any) -> None:
        missing = [name for name in plugin.hooks if _dotted(name) not in HookRegistry._patched]
        _start(plugin, scheduler, missing)

    for name, hook in plugin.hooks.items():
        HookRegistry.register(_dotted(name), hook, HookType.AROUND)
    HookRegistry.register(_dotted(support.START), start, HookType.AFTER)
    return plugin


def _dotted(name: str) -> str:
    return name.replace(":", ".")


def _start(plugin: Any, scheduler: Any, missing: list[str]) -> None:
    """This comes before SGLang sizes its KV cache and captures its graphs.

    Raises:
        BuildError: if the kernels are neither prebuilt nor can be compiled, which ends start-up.
    """
    from sglang.srt.runtime_context import get_parallel

    try:
        if missing:
            raise Unsupported(f"SGLang did not apply its hook to {', '.join(missing)}")
        support.check_server(scheduler)
    except Unsupported as reason:
        plugin.is_active = False
        return SGLANG.decline(reason)
    if scheduler.draft_worker is not None:  # only the last stage of a pipeline has one
        plugin.warm_up(scheduler.spec_algorithm, scheduler.model_config.vocab_size, "cuda")
        if get_parallel().tp_rank == 0:
            SGLANG.announce("verifies drafts")
