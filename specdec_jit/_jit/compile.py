"""Runs the compilers."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from .cache import log
from .errors import BuildError
from .ffi import tvm_ffi
from .spec import CXX_FLAGS, LINK_FLAGS, Artifact, Cubin, Module, Target
from .toolchain import Toolchain, has_static_library, toolkit_root

_LIBRARY, _CUBIN = "module.so", "kernel.cubin"
_TRIAL = """
import ctypes, sys
ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
print("loading", flush=True)
library = ctypes.CDLL(sys.argv[2])
if sys.argv[3]:
    getattr(library, "__tvm_ffi_" + sys.argv[3])
"""


def compile_artifact(
    artifact: Artifact, sources: dict[str, bytes], target: Target, toolchain: Toolchain, work: Path
) -> bytes:
    """Build in the empty folder `work`, and return the file's content.

    nvcc hands its paths to a shell, so it is shown only plain relative ones. Compiling a copy of
    the sources also ensures that the result is made of the very bytes that were hashed.
    """
    for name, text in sources.items():
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_bytes(text)
    if isinstance(artifact, Cubin):
        return _compile_cubin(artifact, target, toolchain, work)
    return _compile_module(artifact, target, toolchain, work)


def _compile_cubin(cubin: Cubin, target: Target, toolchain: Toolchain, work: Path) -> bytes:
    command = [*_stage_nvcc(toolchain, target, work), *cubin.recipe(target), "-o", _CUBIN]
    _run([command], toolchain, work)
    report = (work / f"{_CUBIN}.log").read_text(errors="replace")
    log.debug("specdec_jit: compiled %s for %s\n%s", cubin.name, target, report)
    if not (content := (work / _CUBIN).read_bytes()).startswith(b"\x7fELF"):
        raise BuildError(f"what nvcc has written is no cubin\ncompilers: {toolchain}")
    return content


def _compile_module(module: Module, target: Target, toolchain: Toolchain, work: Path) -> bytes:
    includes = [f"-I{path}" for path in tvm_ffi.libinfo.include_paths()]
    cxx = [*toolchain.cxx.command, *CXX_FLAGS, "-I.", *includes]
    nvcc = _stage_nvcc(toolchain, target, work)
    units = module.units(target)
    compiles = [[*(nvcc if u.endswith(".cu") else cxx), "-c", u, "-o", f"{u}.o"] for u in units]
    _run(compiles, toolchain, work)

    # The process may already hold a C++ library that is older than the compiler's.
    flags = [*LINK_FLAGS, *["-static-libstdc++"] * has_static_library(toolchain.cxx)]
    # The wheels keep cudart in lib, where nvcc does not look. tvm-ffi's symbols are already global.
    linker = [*nvcc, "-Ltoolkit/lib", _for_host(flags, work / "link")] if nvcc else [*cxx, *flags]
    _run([[*linker, "-shared", *(f"{u}.o" for u in units), "-o", _LIBRARY]], toolchain, work)
    _try_loading(work / _LIBRARY, module.witness or "", toolchain)
    return (work / _LIBRARY).read_bytes()


def _stage_nvcc(toolchain: Toolchain, target: Target, work: Path) -> list[str]:
    if toolchain.nvcc is None:
        return []
    (work / "toolkit").symlink_to(toolkit_root(toolchain.nvcc))
    # nvcc cannot take a launcher. The program keeps its name, by which ccache knows what to run.
    program, *flags = toolchain.cxx.without_launcher()
    host = Path(shutil.which(program) or program).absolute()
    (work / "host").symlink_to(host.parent)
    host_options = f"-ccbin=host/{host.name}", _for_host(flags, work / "compile")
    return ["toolkit/bin/nvcc", *host_options, *target.nvcc_flags(), "-I."]


def _for_host(flags: Sequence[str], file: Path) -> str:
    """Pass flags through nvcc in a file, as it would split them at commas and spaces."""
    file.write_text(" ".join(re.sub(r"([\s'\"\\])", r"\\\1", flag) for flag in flags) + "\n")
    return f"-Xcompiler=@{file.name}"


def _run(commands: list[list[str]], toolchain: Toolchain, work: Path) -> None:
    """Run them side by side. A thread pool would refuse work once the main thread has returned."""
    # Files and not pipes, which a process forked meanwhile could hold open for ever.
    logs = [work / f"{command[-1]}.log" for command in commands]
    with ExitStack() as running:
        processes = [
            running.enter_context(
                subprocess.Popen(
                    command,
                    cwd=work,
                    env={**os.environ, "TMPDIR": ".", "LC_ALL": "C"},
                    stdin=subprocess.DEVNULL,
                    stdout=running.enter_context(output_file.open("wb")),
                    stderr=subprocess.STDOUT,
                )
            )
            for command, output_file in zip(commands, logs, strict=True)
        ]
    for command, process, output_file in zip(commands, processes, logs, strict=True):
        if process.returncode != 0:
            output = output_file.read_text(errors="replace")
            raise BuildError(
                f"{_cause(process.returncode, output)}\ncompilers: {toolchain}\n"
                f"command: {shlex.join(command)}\n{output[-4000:]}"
            )


def _try_loading(library: Path, witness: str, toolchain: Toolchain) -> None:
    """Load it in another process, because a library can end the one that it does not suit.

    That cannot be done from a folder mounted noexec, or inside a program that embeds Python.
    """
    is_python = os.path.basename(sys.executable or "").startswith("python")
    if not is_python or os.statvfs(library).f_flag & os.ST_NOEXEC:
        return
    libraries = tvm_ffi.libinfo.find_libtvm_ffi(), str(library)
    command = [sys.executable, "-S", "-c", _TRIAL, *libraries, witness]
    output_file = library.with_suffix(".trial")
    with output_file.open("wb") as stream:
        code = subprocess.call(command, stdin=subprocess.DEVNULL, stdout=stream, stderr=stream)
    _, began, output = output_file.read_text(errors="replace").partition("loading\n")
    if began and code != 0:
        raise BuildError(f"the library does not load\ncompilers: {toolchain}\n{output[-4000:]}")


def _cause(code: int, output: str) -> str:
    if code in (-signal.SIGKILL, 128 + signal.SIGKILL) or re.search("Killed|signal 9", output):
        return "the compiler was killed, most likely for lack of memory"
    if header := re.search(r"fatal error: '?([^\s:']+)(: No such file|' file not found)", output):
        return f"the header {header[1]} is missing, so the toolchain is incomplete"
    if re.search("unsupported (GNU|clang) version", output):
        return "the C++ compiler is too new for this nvcc; set CXX to an older one"
    if "No space left" in output:
        return "the disk that holds the temporary folder is full"
    return f"the compiler failed with exit code {code}"
