# Sourced by the other scripts: `use_venv EXTRAS [FOLDER]` creates that folder (by default .venv),
# installs this checkout there with those extras, and activates it. The compiler comes from pip
# unless the machine has one.
use_venv() {
  cd "$(dirname "${BASH_SOURCE[0]}")/.."
  local extras=$1 folder=${2:-.venv}
  command -v nvcc >/dev/null || extras+=,nvcc
  [ -x "$folder/bin/python" ] || "${PYTHON:-python3}" -m venv "$folder"
  . "$folder/bin/activate"
  local stamp="$folder/installed-$extras"
  if ! cmp -s pyproject.toml "$stamp"; then
    # With no GPU driver to suit, take the torch that the project is developed against.
    command -v nvidia-smi >/dev/null || python -m pip install --quiet torch==2.13.0
    python -m pip install --quiet --editable ".[$extras]"
    cp pyproject.toml "$stamp"
  fi
}

# Python compiles the few modules that it imports, which is much quicker than pip compiling all.
export PIP_COMPILE=0
unset PYTHONDONTWRITEBYTECODE
