"""`python -m specdec_jit check`: whether the plugin will serve each installed engine."""

import enum
import importlib.metadata
from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import torch

from _specdec_jit_plugins import SWITCH, mode

from ._jit import settings
from ._jit.loader import Loader
from ._jit.spec import Target
from ._launch.abi import SOURCES
from ._launch.libraries import target_of
from ._launch.selection import ENGINES, artifacts_in
from ._plugins.core.engine import is_installed

_USUAL_SIZE = 32768


class Verdict(enum.Enum):
    """From the best to the worst. The values are exit statuses."""

    READY = 0
    PENDING = 3  # Start-up will have to compile kernels, or to try the release.
    FAILS = 1


class Finding(NamedTuple):
    verdict: Verdict
    text: str


class Deployment(NamedTuple):
    targets: Sequence[Target]
    gpu: torch.device | None  # one of this machine's
    dtypes: Sequence[str]
    vocabulary_size: int | None


def check(deployment: Deployment, only: str | None = None) -> int:
    """Print the findings, and return the exit status."""
    wanted = [only] if only else list(ENGINES)
    installed = [name for name in wanted if is_installed(name)]
    if not installed:
        print(f"Found no {' or '.join(wanted)}. Install specdec_jit in the engine's environment.")
        return Verdict.FAILS.value
    verdicts = []
    for name in installed:
        plugin = import_module(f"{__package__}._plugins.{name}.rehearsal")
        kernels = list(_kernels(name, deployment))
        findings = [_release(name, plugin, deployment), *kernels]
        print(f"{plugin.ENGINE.name} {plugin.ENGINE.version}")
        for verdict, text in findings:
            print(f"  {verdict.name.lower():8}{text}")
            verdicts.append(verdict)
    if mode() == "off":
        print(f"The plugin is switched off here. Start the engine with {SWITCH}=1 or require.")
    return max(verdicts, key=list(Verdict).index).value


def _release(name: str, plugin: Any, deployment: Deployment) -> Finding:
    def fails(reason: str) -> Finding:
        return Finding(Verdict.FAILS, f"The plugin will NOT serve it: {reason}.")

    engine = plugin.ENGINE
    try:
        engine.load()
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and str(error.name).startswith(f"{name}."):
            return fails(engine.explain(error))
        return fails(f"importing it raises {error!r}. Mend its installation")
    if not importlib.metadata.entry_points(group=plugin.ENTRY_POINTS, name="specdec_jit"):
        return fails("the engine finds no entry point for it. Install specdec_jit with pip")
    try:
        if not plugin.is_allowed():
            return fails(f"{name.upper()}_PLUGINS leaves it out. Add specdec_jit to that list")
        plugin.check_names()
        if engine.is_tested():
            return Finding(Verdict.READY, "The plugin will serve this release, which was tested.")
    except Exception as error:
        return fails(engine.explain(error))

    def pending(advice: str) -> Finding:
        return Finding(
            Verdict.PENDING, f"This release is untested, so a trial will decide. {advice}."
        )

    gpu, dtype = deployment.gpu, getattr(torch, deployment.dtypes[0])
    if gpu is None or _kernels_for(name, target_of(gpu), deployment).verdict != Verdict.READY:
        return pending("To run it now, repeat this check on the GPU, with the kernels prebuilt")
    try:
        with plugin.made_up_server(dtype, deployment.vocabulary_size or _USUAL_SIZE, gpu) as start:
            try:
                start()
            except Exception as error:
                return fails(engine.explain(error))
    except Exception as error:
        return pending(f"It needs a real model ({error!r}). Start with {SWITCH}=require")
    return Finding(Verdict.READY, "The plugin will serve this release, which has passed its trial.")


def _kernels(name: str, deployment: Deployment) -> Iterator[Finding]:
    if not deployment.targets:
        yield Finding(
            Verdict.FAILS, "There is no GPU here. Name the deployment's, as in --arch 90."
        )
    for target in deployment.targets:
        yield _kernels_for(name, target, deployment)


def _kernels_for(name: str, target: Target, deployment: Deployment) -> Finding:
    size, loader = deployment.vocabulary_size, Loader(SOURCES, target)
    needed = artifacts_in(name, target, deployment.dtypes, size or 0)
    missing = [artifact for artifact in needed if loader.load_if_cached(artifact) is None]
    if not missing:
        text = f"All {len(needed)} kernels for {target} are in {settings.cache_dir()}."
        return Finding(Verdict.READY, text)
    options = f"--for {name} --arch {target.arch} --dtype {' '.join(deployment.dtypes)}"
    options += f" --vocabulary-size {size}" if size else ""
    text = f"{len(missing)} of {len(needed)} kernels are missing: {loader.absence(missing[0])}."
    remedy = f"To prebuild them: python -m specdec_jit build {options}"
    if loader.obstacle:
        return Finding(Verdict.FAILS, f"{text} Start-up cannot compile: {loader.obstacle} {remedy}")
    return Finding(Verdict.PENDING, f"{text} Start-up will compile those that it needs. {remedy}")
