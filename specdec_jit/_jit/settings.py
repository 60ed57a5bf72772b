"""The environment variables, read when they are needed and not at import."""

import os
from pathlib import Path

CACHE_DIR = "SPECDEC_JIT_CACHE_DIR"
NO_COMPILE = "SPECDEC_JIT_NO_COMPILE"
NVCC = "SPECDEC_JIT_NVCC"


def cache_dir() -> Path:
    if chosen := os.environ.get(CACHE_DIR):
        return Path(os.path.expanduser(chosen)).absolute()
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    # With no home at all, the path is one that cannot be written, and builds stay private.
    return Path(base if os.path.isabs(base) else os.devnull, "specdec_jit")


def may_compile() -> bool:
    return os.environ.get(NO_COMPILE, "").lower() in ("", "0", "false", "no", "off")
