"""Imports tvm-ffi without starting CUDA.

On import, tvm-ffi asks torch whether CUDA is available. By default torch starts the driver to
answer, after which no forked child can use a GPU. The setting below makes it ask NVML instead.
"""

import os

_SETTING = "PYTORCH_NVML_BASED_CUDA_CHECK"
_before = os.environ.get(_SETTING)
os.environ[_SETTING] = "1"
try:
    import tvm_ffi
    import tvm_ffi.libinfo
finally:
    if _before is None:
        del os.environ[_SETTING]
    else:
        os.environ[_SETTING] = _before

__all__ = ["tvm_ffi"]
