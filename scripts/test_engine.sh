#!/usr/bin/env bash
# `test_engine.sh vllm` or `test_engine.sh sglang` runs a plugin's tests against the newest release
# of the real engine that it supports, and `test_engine.sh vllm==0.34.0` against that one. Each
# engine gets an environment of its own. Further arguments go to pytest. With a GPU, install the
# engine as usual and run `pytest tests/plugins/vllm_engine` or `sglang_engine` instead.
set -euo pipefail
declare -A newest=([vllm]=0.36.0 [sglang]=1.0.1)
wanted=${1:-none}
engine=${wanted%%==*}
: "${newest[$engine]:?the first argument must be vllm or sglang, with or without ==RELEASE}"
[[ $wanted == *==* ]] && release=${wanted#*==} || release=${newest[$engine]}
. "$(dirname "$0")/venv.sh"
use_venv test
if [ ! -d ".venv-$engine" ]; then  # It starts with hard links to those packages.
  python -m venv --without-pip ".venv-$engine"
  cp --archive --link .venv/lib/. ".venv-$engine/lib"
fi
use_venv test ".venv-$engine"
needs=tests/plugins/${engine}_engine/requirements.txt
stamp=.venv-$engine/installed-$engine
if ! cmp -s "$needs" "$stamp"; then
  python -m pip install --quiet --no-warn-conflicts --requirement "$needs"
  cp "$needs" "$stamp"
fi
folder=$PWD/.venv-$engine/releases/$release
if [ ! -d "$folder" ]; then
  python -m pip install --quiet --no-deps --upgrade --target "$folder.part" "$engine==$release"
  mv "$folder.part" "$folder"
fi
export PYTHONPATH=$folder${PYTHONPATH:+:$PYTHONPATH}
exec python -m pytest "tests/plugins/${engine}_engine" "${@:2}"
