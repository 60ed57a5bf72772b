"""The entry points through which engines load specdec_jit's plugins.

An engine calls these in every process, whether or not the plugin is wanted. They live outside the
package so that nothing more is imported unless the switch is set.
"""

import os

SWITCH = "SPECDEC_JIT_PLUGIN"


def _is_switched_on() -> bool:
    return os.environ.get(SWITCH, "").lower() not in ("", "0", "false", "no", "off")


def register_with_vllm() -> None:
    if _is_switched_on():
        from specdec_jit._plugins.vllm.hooks import register

        register()


def register_with_sglang() -> None:
    if _is_switched_on():
        from specdec_jit._plugins.sglang.hooks import register

        register()
