# Sourced by the other scripts: `use_venv EXTRAS` creates .venv, installs this checkout there with
# those extras, and activates it. The compiler comes from pip unless the machine has one.
use_venv() {
  cd "$(dirname "${BASH_SOURCE[0]}")/.."
  local extras=$1
  command -v nvcc >/dev/null || extras+=,nvcc
  [ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
  . .venv/bin/activate
  local stamp=".venv/installed-$extras"
  if ! cmp -s pyproject.toml "$stamp"; then
    # With no GPU driver to suit, take the torch that the project is developed against.
    command -v nvidia-smi >/dev/null || python -m pip install --quiet torch==2.13.0
    python -m pip install --quiet --editable ".[$extras]"
    cp pyproject.toml "$stamp"
  fi
}
