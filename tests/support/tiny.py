"""A module that compiles in a moment, and a compiler that can be watched and held up."""

import shlex
import shutil
from pathlib import Path

from specdec_jit._jit import cache, loader, spec

SOURCE = """
#include "answer.h"
struct Any { int type, padding; long value; };
extern "C" __attribute__((visibility("default"))) int __tvm_ffi_answer(void*, Any*, int, Any* out) {
  *out = {1, 0, ANSWER};
  return 0;
}
"""


def write_sources(root, answer=42):
    root.mkdir(parents=True, exist_ok=True)
    (root / "tiny.cc").write_text(SOURCE)
    (root / "kernel.cu").write_text("__global__ void kernel() {}\n")
    (root / "answer.h").write_text(f"#define ANSWER {answer}\n")
    return root


MODULE = spec.Module("tiny", ("tiny.cc",), ("tiny.cc", "kernel.cu"), witness="answer")


def load(root, target=spec.CPU):
    return loader.Loader(Path(root), target).load(MODULE)


def prebuild(project):
    return loader.Prebuilder(project.sources, spec.CPU, cache.Cache(project.cache)).build(MODULE)


def answer(root, target=spec.CPU):
    return load(root, target).answer()


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


class Compiler:
    """g++, but it counts its compiles, and waits (up to a minute) while `hold` exists."""

    def __init__(self, folder):
        self.path, self.log, self.hold = folder / "g++", folder / "compiles", folder / "hold"
        self.real = shutil.which("g++")
        self.behave()

    def behave(self, before_compile=":", version=None):
        log, hold = shlex.quote(str(self.log)), shlex.quote(str(self.hold))
        script(
            self.path,
            f"""case " $* " in
            *" --version "*) {f"echo {version}; exit" if version else ":"};;
            *" -c tiny.cc "*) echo >> {log}; {before_compile}
                for i in $(seq 600); do [ -e {hold} ] || break; sleep 0.1; done;;
            esac
            exec {self.real} "$@" """,
        )

    @property
    def compiles(self):
        return len(self.log.read_text()) if self.log.exists() else 0
