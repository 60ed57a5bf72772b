#!/usr/bin/env bash
# Sets everything up and runs the tests, except the slow ones. Arguments go to pytest.
set -euo pipefail
. "$(dirname "$0")/venv.sh"
use_venv test
exec python -m pytest --numprocesses=2 --dist=worksteal -m "not slow" "$@"
