#!/usr/bin/env bash
# Sets everything up and runs the demo. Arguments go to demo.py.
set -euo pipefail
. "$(dirname "$0")/venv.sh"
use_venv demo
exec python scripts/demo.py "$@"
