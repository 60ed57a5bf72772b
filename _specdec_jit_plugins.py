"""The entry points through which engines load specdec_jit's plugins.

An engine calls these in every process, whether or not the plugin is wanted. They live outside the
package so that nothing more is imported unless the switch is set.
"""

import os
from importlib import import_module

SWITCH = "SPECDEC_JIT_PLUGIN"
_MODES = {
    **dict.fromkeys(("", "0", "false", "no", "off"), "off"),
    **dict.fromkeys(("1", "true", "yes", "on"), "on"),
    "require": "require",
}


def mode() -> str:
    """Return "off", "on" or "require"."""
    value = os.environ.get(SWITCH, "")
    if value.lower() not in _MODES:
        raise SystemExit(f"{SWITCH} must be 0, 1 or require, got {value!r}")
    return _MODES[value.lower()]


def _register(engine: str) -> None:
    if mode() == "off":
        return
    try:
        import_module(f"specdec_jit._plugins.{engine}.hooks").register()
    except Exception as error:
        if mode() == "require":  # SGLang would log any other exception, and go on.
            raise SystemExit(f"{type(error).__name__}: {error}") from error
        raise


def register_with_vllm() -> None:
    _register("vllm")


def register_with_sglang() -> None:
    _register("sglang")
