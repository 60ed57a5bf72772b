#!/usr/bin/env bash
# `test_engine.sh vllm` or `test_engine.sh sglang` runs a plugin's tests against the real engine,
# which gets an environment of its own. Further arguments go to pytest. With a GPU, install the
# engine as usual and run `pytest tests/plugins/vllm_engine` or `sglang_engine` instead.
set -euo pipefail
declare -A releases=([vllm]=0.35.0 [sglang]=1.0.1)
engine=${1:-none}
release=${releases[$engine]:?the first argument must be vllm or sglang}
. "$(dirname "$0")/venv.sh"
use_venv test ".venv-$engine"
needs=tests/plugins/${engine}_engine/requirements.txt
stamp=.venv-$engine/installed-$engine
if ! cmp -s "$needs" "$stamp"; then
  python -m pip install --quiet --no-warn-conflicts --requirement "$needs"
  python -m pip install --quiet --no-deps "$engine==$release"
  cp "$needs" "$stamp"
fi
exec python -m pytest "tests/plugins/${engine}_engine" "${@:2}"
