#!/usr/bin/env python3
"""Prebuild the kernels, with or without a GPU: `aot_build.py --arch 90 --for vllm`.

The same as `python -m specdec_jit build`, for the checkout that this script is in.
"""

import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    sys.argv.insert(1, "build")
    runpy.run_module("specdec_jit", run_name="__main__")
