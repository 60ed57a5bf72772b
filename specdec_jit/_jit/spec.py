"""What is built: modules and cubins, their targets, and every flag."""

import hashlib
import platform
import re
from dataclasses import dataclass
from pathlib import Path

from .errors import BuildError
from .ffi import tvm_ffi

OLDEST_ARCH = 80
# These Tegra GPUs share no binaries with the others of their generation.
_TEGRA_ARCHS = (87, 101)

# Neither compiler may fuse a multiply and an add on its own: results have to be the same bits
# wherever a function is inlined. Hidden symbols keep two modules from sharing static variables.
HOST_FLAGS = ("-fPIC", "-fvisibility=hidden", "-ffp-contract=off")
CXX_FLAGS = ("-std=c++17", "-O2", "-ftree-vectorize", "-fno-trapping-math", "-pthread", *HOST_FLAGS)
# A module keeps its copy of the C++ library to itself, and only as much of it as it uses.
LINK_FLAGS = ("-Wl,--exclude-libs,ALL", "-Wl,-Bsymbolic", "-Wl,--gc-sections", "-Wl,--strip-debug")
NVCC_FLAGS = (
    "-std=c++17",
    "-O3",
    "--fmad=false",
    "--prec-div=false",
    f"-Xcompiler={','.join(HOST_FLAGS)}",
)


def digest(*parts: str | bytes) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else part.encode()
        hasher.update(len(data).to_bytes(8, "little"))
        hasher.update(data)
    return hasher.hexdigest()[:16]


@dataclass(frozen=True)
class Target:
    """A GPU architecture such as 90, or None for the CPU."""

    arch: int | None

    def __post_init__(self) -> None:
        if self.arch is not None and self.arch < OLDEST_ARCH:
            raise BuildError(f"specdec_jit needs sm_{OLDEST_ARCH} or newer, not sm_{self.arch}")

    def __str__(self) -> str:
        return "cpu" if self.arch is None else f"sm_{self.arch}"

    @staticmethod
    def named(name: str) -> "Target | None":
        arch = name.removeprefix("sm_")
        if arch.isdigit() and int(arch) >= OLDEST_ARCH:
            return Target(int(arch))
        return CPU if name == "cpu" else None

    def nvcc_flags(self) -> tuple[str, ...]:
        # Hopper's tensor cores need its own instructions, and no other GPU takes its code anyway.
        arch = "90a" if self.arch == 90 else self.arch
        return (*NVCC_FLAGS, f"-gencode=arch=compute_{arch},code=sm_{arch}")

    def served_by(self) -> list["Target"]:
        """The targets whose code runs here, best first: sm_89 also runs sm_86 and sm_80."""
        if self.arch is None or self.arch in _TEGRA_ARCHS:
            return [self]
        archs = range(self.arch, self.arch // 10 * 10 - 1, -1)
        return [Target(arch) for arch in archs if arch not in _TEGRA_ARCHS]


CPU = Target(None)


def read_sources(root: Path) -> dict[str, bytes]:
    """Read the whole source tree, which is small, so that no include can be missed."""
    files = (f for f in root.rglob("*") if f.suffix in (".h", ".cc", ".cuh", ".cu"))
    return {file.relative_to(root).as_posix(): file.read_bytes() for file in sorted(files)}


@dataclass(frozen=True)
class Module:
    """One shared library. `cpu` and `cuda` list its translation units.

    A library that does not export the function `witness` has been linked wrongly.
    """

    name: str
    cpu: tuple[str, ...]
    cuda: tuple[str, ...]
    witness: str | None = None
    suffix = ".so"

    def units(self, target: Target) -> tuple[str, ...]:
        return self.cpu if target.arch is None else self.cuda

    def recipe(self, target: Target) -> tuple[str, ...]:
        return *CXX_FLAGS, *LINK_FLAGS, *self.units(target)


@dataclass(frozen=True)
class Cubin:
    """One variant of a kernel, as GPU code alone. A module loads and launches it."""

    name: str
    unit: str
    variant: int
    suffix = ".cubin"

    def recipe(self, target: Target) -> tuple[str, ...]:
        return "-cubin", "-Xptxas=-v", f"-DSPECDEC_VARIANT={self.variant}", self.unit


Artifact = Module | Cubin


def ffi_version_for(artifact: Artifact) -> str | None:
    """A module is compiled against the installed tvm-ffi. A cubin does not depend on it."""
    return re.sub(r"[^\w.]", "_", tvm_ffi.__version__) if isinstance(artifact, Module) else None


def digest_of(artifact: Artifact, target: Target, sources: dict[str, bytes]) -> str:
    """Hash all that decides what is built, except the versions of the compilers and of tvm-ffi."""
    flags = () if target.arch is None else target.nvcc_flags()
    setup = platform.machine(), *flags, *artifact.recipe(target)
    return digest(*setup, *sources, *sources.values())
