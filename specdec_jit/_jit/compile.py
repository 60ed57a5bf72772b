"""Runs the compilers."""

import os
import re
import shlex
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .errors import BuildError
from .ffi import tvm_ffi
from .spec import CXX_FLAGS, Module, Target
from .toolchain import Toolchain, check_support, toolkit_root


def compile_module(
    module: Module, sources: dict[str, bytes], target: Target, toolchain: Toolchain, work: Path
) -> bytes:
    """Build in the empty folder `work`, and return the library.

    nvcc hands its paths to a shell, so it is shown only plain relative ones. Compiling a copy of
    the sources also ensures that the library is made of the very bytes that were hashed.
    """
    for name, text in sources.items():
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_bytes(text)
    includes = [f"-I{path}" for path in tvm_ffi.libinfo.include_paths()]
    cxx = [*toolchain.cxx.command, *CXX_FLAGS, "-I.", *includes]
    nvcc = _stage_nvcc(toolchain, target, work)
    units = module.units(target)
    compiles = [[*(nvcc if u.endswith(".cu") else cxx), "-c", u, "-o", f"{u}.o"] for u in units]
    with ThreadPoolExecutor(len(units)) as pool:
        list(pool.map(lambda command: _run(command, toolchain, work), compiles))
    # The wheels keep cudart in lib, where nvcc does not look. tvm-ffi's symbols are already global.
    linker = [*nvcc, "-Ltoolkit/lib"] if nvcc else cxx
    _run([*linker, "-shared", *(f"{u}.o" for u in units), "-o", "module.so"], toolchain, work)
    return (work / "module.so").read_bytes()


def _stage_nvcc(toolchain: Toolchain, target: Target, work: Path) -> list[str]:
    if toolchain.nvcc is None:
        return []
    check_support(toolchain.nvcc, target)
    (work / "toolkit").symlink_to(toolkit_root(toolchain.nvcc))
    host = Path(toolchain.cxx.command[-1])  # without its launcher, which nvcc cannot take
    (work / "host").symlink_to(host.parent)
    ccbin = [f"-ccbin=host/{host.name}"] if host.is_absolute() else []
    return ["toolkit/bin/nvcc", *ccbin, *target.nvcc_flags(), "-I."]


def _run(command: list[str], toolchain: Toolchain, work: Path) -> None:
    # A file and not a pipe, which a process forked meanwhile could hold open for ever.
    log = work / f"{command[-1]}.log"
    with log.open("wb") as stream:
        code = subprocess.call(
            command,
            cwd=work,
            env={**os.environ, "TMPDIR": ".", "LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            stdout=stream,
            stderr=stream,
        )
    if code != 0:
        output = log.read_text(errors="replace")
        versions = ", ".join(str(tool) for tool in (toolchain.nvcc, toolchain.cxx) if tool)
        raise BuildError(
            f"{_cause(code, output)}\ncompilers: {versions}\n"
            f"command: {shlex.join(command)}\n{output[-4000:]}"
        )


def _cause(code: int, output: str) -> str:
    if code in (-signal.SIGKILL, 128 + signal.SIGKILL) or re.search("Killed|signal 9", output):
        return "the compiler was killed, most likely for lack of memory"
    if header := re.search(r"fatal error: '?([^\s:']+)(: No such file|' file not found)", output):
        return f"the header {header[1]} is missing, so the toolchain is incomplete"
    if "No space left" in output:
        return "the disk that holds the temporary folder is full"
    return f"the compiler failed with exit code {code}"
