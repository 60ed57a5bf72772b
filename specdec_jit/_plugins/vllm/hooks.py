"""Attaches the plugin to each vLLM worker, once that has loaded its model."""

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any

from ... import __version__
from . import log
from .support import Unsupported, check_worker, differs


@functools.cache
def register() -> None:
    """Wrap a worker's start-up. This runs in the front end too, so it imports no worker code."""
    try:
        wrapper = import_module("vllm.v1.worker.worker_base").WorkerWrapperBase
        _after(wrapper, "init_device", _watch_worker)
    except (ImportError, AttributeError) as error:
        _decline(f"this vLLM starts its workers in another way ({error})")


def _after(owner: Any, name: str, action: Callable[..., None]) -> None:
    """Make a method also call `action`, with the same positional arguments, when it returns."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        action(*args)
        return result

    setattr(owner, name, wrapped)


def _decline(reason: object) -> None:
    log.warning("specdec_jit is NOT active, and vLLM's own sampler runs: %s.", reason)


def _watch_worker(wrapper: Any, *_: Any) -> None:
    try:
        worker = wrapper.worker
        _after(worker, "load_model", lambda *_: attach(worker))
    except AttributeError as error:
        _decline(f"this vLLM loads its models in another way ({error})")


def attach(worker: Any) -> None:
    """Replace the worker's samplers. All that can fail comes before the first change.

    Raises:
        BuildError: if the kernels are neither prebuilt nor can be compiled, which ends start-up.
    """
    try:
        if not check_worker(worker):
            return
        from .sampler import Plugin

        runner = worker.model_runner
        plugin = Plugin(runner.sampler, runner.rejection_sampler)
    except (ImportError, AttributeError) as error:
        _decline(differs(str(error)))
    except Unsupported as reason:
        _decline(reason)
    else:
        plugin.install()
        _after(worker, "compile_or_warm_up_model", lambda *_: _begin_serving(worker))


def _begin_serving(worker: Any) -> None:
    worker.model_runner.sampler.specdec_jit.end_warm_up()
    if import_module("vllm.distributed").get_tensor_model_parallel_rank() == 0:
        log.info("specdec_jit %s is active: it samples tokens and verifies drafts.", __version__)
