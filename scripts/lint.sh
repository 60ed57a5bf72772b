#!/usr/bin/env bash
# Sets everything up and runs the linters.
set -euo pipefail
. "$(dirname "$0")/venv.sh"
use_venv lint
ruff check .
ruff format --check .
mypy
find kernels_src tests -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh' |
  xargs clang-format --dry-run --Werror
