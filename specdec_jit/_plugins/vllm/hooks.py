"""Attaches the plugin to each vLLM worker, once that has loaded its model."""

import functools
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any

from ..engine import Unsupported
from . import VLLM
from .support import check_worker


@functools.cache
def register() -> None:
    """Wrap a worker's start-up. This runs in the front end too, so it imports no worker code."""
    try:
        wrapper = import_module("vllm.v1.worker.worker_base").WorkerWrapperBase
        _after(wrapper, "init_device", _watch_worker)
    except (ImportError, AttributeError) as error:
        VLLM.decline(f"this vLLM starts its workers in another way ({error})")


def _after(owner: Any, name: str, action: Callable[..., None]) -> None:
    """Make a method also call `action`, with the same positional arguments, when it returns."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        action(*args)
        return result

    setattr(owner, name, wrapped)


def _watch_worker(wrapper: Any, *_: Any) -> None:
    try:
        worker = wrapper.worker
        cache = _postpone_dense_cache(worker)
        _after(worker, "load_model", lambda *_: attach(worker, cache))
    except AttributeError as error:
        VLLM.decline(f"this vLLM loads its models in another way ({error})")


def _postpone_dense_cache(worker: Any) -> Any:
    """If this vLLM drafts in another way, it keeps doing so."""
    with suppress(ImportError, AttributeError):
        from .drafts import DenseCache

        return DenseCache(worker.model_runner)


def attach(worker: Any, cache: Any = None) -> None:
    """Replace the worker's samplers. All that can fail comes before the first change.

    Raises:
        BuildError: if the kernels are neither prebuilt nor can be compiled, which ends start-up.
    """
    speculator = cache.speculator if cache and cache.is_postponed() else None
    try:
        plugin = _plugin_for(worker, speculator)
    except (ImportError, AttributeError) as error:
        VLLM.decline(VLLM.differs(str(error)))
    except Unsupported as reason:
        VLLM.decline(reason)
    else:
        if plugin is not None:
            plugin.install()
            _after(worker, "compile_or_warm_up_model", lambda *_: _begin_serving(worker))
    if cache and cache.is_postponed():
        cache.allocate()


def _plugin_for(worker: Any, speculator: Any) -> Any:
    if not check_worker(worker):
        return None
    from .sampler import Plugin

    return Plugin(worker.model_runner.sampler, worker.model_runner.rejection_sampler, speculator)


def _begin_serving(worker: Any) -> None:
    plugin = worker.model_runner.sampler.specdec_jit
    plugin.end_warm_up()
    if import_module("vllm.distributed").get_tensor_model_parallel_rank() == 0:
        draws = "draws and " if plugin.drafts else ""
        VLLM.announce(f"samples tokens and {draws}verifies drafts")
