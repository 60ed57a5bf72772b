"""Runs the steps of the Dockerfile without Docker.

Each stage is a folder with a new virtual environment, which sees the packages of this one except
specdec_jit. So this environment plays the engine's image. pip needs its index, as in Docker.
"""

import os
import re
import shlex
import shutil
import subprocess
import sysconfig
import venv
from importlib.util import find_spec
from pathlib import Path

from torch.cuda import is_available

import manual
from helpers import ROOT


class Stage:
    def __init__(self, root, engine, preamble):
        """Python runs `preamble`, which is one line, whenever it starts."""
        self.root, base = root, root / "base"
        venv.create(root / "venv", symlinks=True)
        base.mkdir()
        releases = Path(find_spec(engine).origin).parents[1]
        for folder in dict.fromkeys([releases, Path(sysconfig.get_path("purelib"))]):
            for entry in folder.iterdir():
                if "specdec_jit" not in entry.name and not (base / entry.name).exists():
                    (base / entry.name).symlink_to(entry)
        (packages,) = root.glob("venv/lib/*/site-packages")
        (packages / "base.pth").write_text(f"{base}\n{preamble}\n")
        self.variables = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("SPECDEC_JIT_", "PYTHONPATH", "TRITON_INTERPRET"))
        }
        self.variables["PATH"] = f"{root}/venv/bin:{os.environ['PATH']}"

    def within(self, text):
        return re.sub(r"(?<![\w.])(?=/(?:src|wheels|opt)\b)", str(self.root), text)

    def run(self, command, **changes):
        return subprocess.run(
            ["/bin/sh", "-c", self.within(command)],
            env=self.variables | changes,
            cwd=self.root,
            capture_output=True,
            text=True,
        )


def build_image(folder, engine, preamble=""):
    """Follow the manual's example. Return the last stage, in which no compiler can be found."""
    (example,) = manual.commands(f"docker build --tag {engine}")
    stages, given = [], dict(word.split("=") for word in example if "=" in word)
    for line in (ROOT / "Dockerfile").read_text().splitlines():
        step, _, rest = line.partition(" ")
        if step == "FROM":
            stages.append(stage := Stage(folder / str(len(stages)), engine, preamble))
            if " AS " not in rest:
                stage.variables |= {"PATH": f"{stage.root}/venv/bin", "CXX": "", "CUDA_HOME": ""}
        elif step == "ARG" and rest.startswith("KERNELS="):
            stage.variables["KERNELS"] = given.get("KERNELS", rest.split('"')[1])
        elif step == "ENV":
            stage.variables |= dict(own.split("=") for own in shlex.split(stage.within(rest)))
        elif step == "COPY":
            *origin, source, target = rest.split()
            source = stages[0].within(source) if origin else ROOT / source
            ignored = shutil.ignore_patterns(*(ROOT / ".dockerignore").read_text().split())
            shutil.copytree(source, stage.within(target), ignore=None if origin else ignored)
        elif step == "RUN":
            done = stage.run(rest)
            assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
        else:
            assert step in ("", "#") or line.startswith("ARG BASE="), line
    return stage


def check_image(image, engine):
    """It is ready, uses nothing of the checkout, and fails its check for another GPU."""
    where = image.run("python3 -c 'import specdec_jit; print(specdec_jit.__file__)'").stdout
    assert where.startswith(f"{image.root}/venv")
    for words in manual.commands("python -m specdec_jit check"):
        done, finds_a_gpu = image.run(shlex.join(words)), "--arch" in words or is_available()
        assert ("kernels for sm_90 are in" if finds_a_gpu else "no GPU here") in done.stdout
        assert done.returncode == (0 if finds_a_gpu else 1)
    other = image.run("python3 -m specdec_jit check --arch 90 100")
    assert other.returncode == 1, other.stdout + other.stderr
    assert "which was tested" in other.stdout and "kernels for sm_90 are in" in other.stdout
    assert f"python -m specdec_jit build --for {engine} --arch 100" in other.stdout
