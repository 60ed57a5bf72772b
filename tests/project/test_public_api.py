"""Programs written against a release keep working, so public_api.txt loses nothing without an
upgrade step in CHANGELOG.md."""

import enum
import inspect
import pkgutil
from importlib import import_module

import _specdec_jit_plugins
import specdec_jit.compat
from helpers import ROOT
from specdec_jit._jit import settings
from specdec_jit._plugins.core.settings import KEEP


def describe(name, thing):
    if isinstance(thing, str):
        return [name]
    if isinstance(thing, enum.EnumMeta):
        return [f"{name}.{key} = {member.value}" for key, member in thing.__members__.items()]
    if inspect.isclass(thing) and issubclass(thing, Exception):
        return [f"{name}({thing.__base__.__name__})"]
    given = inspect.signature(thing).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in given if not p.name.startswith("_")]
    return [f"{name}{inspect.Signature(bare)}"]


def public_api():
    adapters = (m.name for m in pkgutil.iter_modules(specdec_jit.compat.__path__))
    names = [f"specdec_jit.compat.{name}" for name in adapters if not name.startswith("_")]
    lines = [settings.CACHE_DIR, settings.NO_COMPILE, settings.NVCC, _specdec_jit_plugins.SWITCH]
    lines.append(KEEP)
    for module in map(import_module, ["specdec_jit", "specdec_jit.distributed", *names]):
        for name in sorted(module.__all__):
            lines += describe(f"{module.__name__}.{name}", getattr(module, name))
    return lines


def test_the_public_names_are_those_listed():
    assert public_api() == (ROOT / "tests/public_api.txt").read_text().splitlines()
