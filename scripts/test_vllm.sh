#!/usr/bin/env bash
# Runs the plugin's tests in a real vLLM, which gets an environment of its own. Arguments go to
# pytest. With a GPU, install vLLM as usual and run `pytest tests/plugins/vllm_engine` instead.
set -euo pipefail
. "$(dirname "$0")/venv.sh"
use_venv test .venv-vllm
needs=tests/plugins/vllm_engine/requirements.txt
if ! cmp -s $needs .venv-vllm/installed-vllm; then
  python -m pip install --quiet --no-warn-conflicts --requirement $needs
  python -m pip install --quiet --no-deps vllm==0.35.0
  cp $needs .venv-vllm/installed-vllm
fi
exec python -m pytest tests/plugins/vllm_engine "$@"
