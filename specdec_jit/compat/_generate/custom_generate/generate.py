"""transformers loads this file, by its name, for `custom_generate=CUSTOM_GENERATE`."""

from specdec_jit.compat.transformers import generate

__all__ = ["generate"]
