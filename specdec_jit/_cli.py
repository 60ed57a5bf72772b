"""The command line: checks and measures the engines' plugins, and manages the kernel cache."""

import argparse
import os
import sys
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path

import torch

from . import __version__
from ._bench import command as bench
from ._check import Deployment, check
from ._jit import settings
from ._jit.cache import Cache, Entry
from ._jit.errors import BuildError
from ._jit.ffi import tvm_ffi
from ._jit.loader import Prebuilder
from ._jit.spec import CPU, Target, digest_of, ffi_version_for, read_sources
from ._jit.toolchain import find_cxx, find_nvcc
from ._launch.abi import SOURCES
from ._launch.libraries import target_of
from ._launch.modules import artifacts_for
from ._launch.selection import DTYPES, ENGINES, artifacts_in

_USUAL_DTYPE = "bfloat16"


def _gpus() -> list[torch.device]:
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


def _info(cache: Cache) -> None:
    print(f"specdec_jit {__version__}, torch {torch.__version__}, tvm-ffi {tvm_ffi.__version__}")
    for name, find in (("c++", find_cxx), ("nvcc", find_nvcc)):
        try:
            print(f"{name}: {find()}")
        except BuildError as error:
            print(f"{name}: {error}")
    for gpu in _gpus():
        major, minor = torch.cuda.get_device_capability(gpu)
        print(f"{gpu}: {torch.cuda.get_device_name(gpu)}, sm_{major}{minor}")
    print(f"compiling at run time: {'allowed' if settings.may_compile() else 'forbidden'}")
    print(f"cache: {cache.root}")
    sources = read_sources(SOURCES)
    states = Counter((entry.target, _state_of(entry, sources)) for entry in cache.entries())
    for (name, state), count in sorted(states.items()):
        target = Target.named(name)
        wanted = f" of {len(artifacts_for(target))}" if target and state == "ready" else ""
        print(f"  {name:8} {count}{wanted} {state}")


def _state_of(entry: Entry, sources: dict[str, bytes]) -> str:
    if target := Target.named(entry.target):
        for artifact in (own for own in artifacts_for(target) if own.name == entry.module):
            if digest_of(artifact, target, sources) != entry.source:
                break
            if entry.ffi != ffi_version_for(artifact):
                return f"for tvm-ffi {entry.ffi}, and not {tvm_ffi.__version__}"
            return "ready" if entry.is_whole() else "damaged"
    return "for another version"


def _targets(args: argparse.Namespace) -> list[Target]:
    return [*dict.fromkeys(map(Target, args.arch) if args.arch else map(target_of, _gpus()))]


def _check(cache: Cache, args: argparse.Namespace) -> int:
    os.environ[settings.CACHE_DIR] = str(cache.root)
    gpu, dtypes = next(iter(_gpus()), None), args.dtype or [_USUAL_DTYPE]
    return check(Deployment(_targets(args), gpu, dtypes, args.vocabulary_size), args.engine)


def _build(cache: Cache, args: argparse.Namespace) -> None:
    gpus = _targets(args)
    if not gpus:
        print("No GPU here and no --arch: building for the CPU alone.")
    targets, wanted = [CPU, *gpus], artifacts_for
    if args.engine:
        targets = gpus or [CPU]
        dtypes, size = args.dtype or [_USUAL_DTYPE], args.vocabulary_size or 0
        wanted = partial(artifacts_in, args.engine, dtypes=dtypes, size=size)
    builders = {target: Prebuilder(SOURCES, target, cache) for target in targets}
    start = time.monotonic()
    with ThreadPoolExecutor(max(args.jobs, 1)) as pool:
        builds = {
            pool.submit(builder.build, artifact): f"{artifact.name} for {target}"
            for target, builder in builders.items()
            for artifact in wanted(target)
        }
        try:
            for done, build in enumerate(as_completed(builds), 1):
                build.result()
                seconds = time.monotonic() - start
                print(f"[{done}/{len(builds)}] {builds[build]} ({seconds:.0f} s)", flush=True)
        finally:
            pool.shutdown(cancel_futures=True)
    print(f"The kernels are in {cache.root}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m specdec_jit", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    check = commands.add_parser("check", help="say whether the plugin will serve each engine")
    bench.add_arguments(commands.add_parser("bench", help="time an engine with and without it"))
    info = commands.add_parser("info", help="show the toolchain, the GPUs and the cache")
    build = commands.add_parser("build", help="compile the kernels ahead of time")
    clean = commands.add_parser("clean", help="delete the compiled kernels")
    for command in (check, info, build, clean):
        command.add_argument("--cache-dir", type=Path, help=f"overrides {settings.CACHE_DIR}")
    for add in (check.add_argument, build.add_argument):
        add("--arch", type=int, nargs="+", help="such as 80 90 100 120 (default: the GPUs present)")
        add("--for", dest="engine", choices=ENGINES, help="only what this engine's plugin can call")
        add("--dtype", nargs="+", choices=DTYPES, help=f"the model's (default: {_USUAL_DTYPE})")
        add("--vocabulary-size", type=int, help="the model's, if it is no multiple of 8")
    build.add_argument(
        "--jobs", type=int, default=min(os.cpu_count() or 1, 8), help="compilers to run at once"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser, words = _parser(), list(sys.argv[1:] if argv is None else argv)
    end = words.index("--") if words[:1] == ["bench"] and "--" in words else len(words)
    args = parser.parse_args(words[:end], argparse.Namespace(engine_flags=words[end + 1 :]))
    if args.command == "build" and not args.engine and (args.dtype or args.vocabulary_size):
        parser.error("--dtype and --vocabulary-size need --for")
    try:
        if args.command == "bench":
            return bench.run(args)
        cache = Cache(args.cache_dir or settings.cache_dir())
        if args.command == "check":
            return _check(cache, args)
        if args.command == "info":
            _info(cache)
        elif args.command == "build":
            _build(cache, args)
        else:
            print(f"Removed {cache.clean()} entries from {cache.root}")
    except (BuildError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0
