"""`launch.py MODULE ARGUMENTS` runs a module of vLLM after `platform_setup`.

The processes that vLLM spawns import this file too, and so are set up alike.
"""

import runpy
import sys

import platform_setup  # noqa: F401

if __name__ == "__main__":
    sys.argv.pop(0)
    runpy.run_module(sys.argv[0], run_name="__main__")
