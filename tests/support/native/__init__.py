"""C++ and CUDA that only the tests need, built by the package's own loader."""

import ctypes
import functools
import shutil
import tempfile
from pathlib import Path

from specdec_jit._jit import cache, loader, settings, spec
from specdec_jit._launch import abi


@functools.cache
def library(file, target=spec.CPU):
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        shutil.copytree(abi.SOURCES, root, dirs_exist_ok=True)
        shutil.copy(Path(__file__).with_name(file), root)
        module = spec.Module(Path(file).stem, (file,), (file,))
        builder = loader.Prebuilder(root, target, cache.Cache(settings.cache_dir()))
        return ctypes.CDLL(builder.build(module))
