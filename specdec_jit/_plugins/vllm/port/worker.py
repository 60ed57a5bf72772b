"""A worker's start-up."""

import functools
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from operator import attrgetter
from pkgutil import resolve_name
from typing import Any

from ...._jit.spec import OLDEST_ARCH
from ...core import guard
from ...core.engine import UNSET, Unsupported
from ...core.ranks import Groups
from . import names
from .heads import DraftProcessors
from .samplers import Samplers
from .speculator import Speculator

_WRAPPER = "vllm.v1.worker.worker_base:WorkerWrapperBase"


def _after(owner: Any, name: str, action: Callable[..., None]) -> None:
    """Make a method also call `action`, with the same positional arguments, when it returns."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def wrapped(*args: Any, **keywords: Any) -> Any:
        result = method(*args, **keywords)
        action(*args)
        return result

    setattr(owner, name, wrapped)


def after_each_worker_starts(action: Callable[[Any], None]) -> None:
    """The action gets what makes a `Worker`. That has its device and its groups, but no model."""
    _after(resolve_name(_WRAPPER), "init_device", lambda own, *_: action(own))


def check_names() -> None:
    """The part of the port's checks that needs neither a worker nor a GPU."""
    for name in (_WRAPPER + ".init_device", *names.KNOWN):
        resolve_name(name)
    for record in (names.BATCH, names.CONTEXT, names.OUTPUT):
        guard.expect_names(resolve_name(record), names.KNOWN[record])


def is_allowed() -> bool:
    allowed = resolve_name("vllm.envs").VLLM_PLUGINS
    return allowed is None or "specdec_jit" in allowed


def copy_variables_to_ray_workers(prefix: str) -> None:
    name = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"
    prefixes = filter(None, [*os.environ.get(name, "").split(","), prefix])
    os.environ[name] = ",".join(dict.fromkeys(prefixes))


class Worker:
    def __init__(self, wrapper: Any) -> None:
        self._worker = worker = wrapper.worker
        attrgetter("compile_or_warm_up_model", "_maybe_get_memory_pool_context")(worker)
        state = resolve_name("vllm.distributed.parallel_state")
        # Each rank of these groups samples for itself, and feeds back its own tokens.
        groups = state.get_tp_group(), state.get_pcp_group()
        self.groups: Groups = [own.cpu_group for own in groups if own.world_size > 1]
        self.is_first_rank = not any(own.rank_in_group for own in groups)

    def after_loading(self, action: Callable[[], None]) -> None:
        _after(self._worker, "load_model", lambda *_: action())

    def after_warm_up(self, action: Callable[[], None]) -> None:
        _after(self._worker, "compile_or_warm_up_model", lambda *_: action())

    def has_own_requests(self) -> bool:
        """Whether this rank samples only its share of each batch."""
        options = getattr(self._worker.model_runner, "parallel_config", None)
        return getattr(options, "enable_batch_sharded_sampling", False)

    def own_memory(self) -> AbstractContextManager[Any]:
        """What is allocated in here leaves the GPU while vLLM sleeps, and comes back intact."""
        return self._worker._maybe_get_memory_pool_context("runtime")

    def speculator(self) -> Speculator | None:
        """Return it if the plugin could draw its drafts. Otherwise it keeps drawing them itself."""
        with suppress(Exception):
            runner = self._worker.model_runner
            kind = type(runner.speculator)
            # With these two options, other code of vLLM's reads the dense cache.
            is_shared = runner.parallel_config.enable_batch_sharded_sampling or runner.pcp_manager
            if f"{kind.__module__}:{kind.__name__}" in names.SPECULATORS and not is_shared:
                return Speculator(runner.speculator)
        return None

    def draft_processors(self) -> DraftProcessors | None:
        """Return None if the drafter is to keep its whole LM head, or has none."""
        with suppress(Exception):
            return DraftProcessors(self._worker.model_runner)
        return None

    def samplers(self) -> Samplers | None:
        """Only the last stage of a pipeline has any."""
        runner = self._worker.model_runner
        platform = resolve_name("vllm.platforms:current_platform")
        if not (platform.is_cuda() and platform.has_device_capability(OLDEST_ARCH)):
            raise Unsupported(f"it needs an NVIDIA GPU from sm_{OLDEST_ARCH}", UNSET)
        if type(runner) is not resolve_name(names.GPU + "model_runner:GPUModelRunner"):
            raise Unsupported(f"it does not know the model runner {type(runner).__name__}", UNSET)
        if runner.is_pooling_model:
            raise Unsupported("a pooling model samples no tokens", UNSET)
        if runner.sampler is None:
            return None
        known = [*map(resolve_name, (names.SAMPLER, names.WATERMARK_SAMPLER, names.VERIFIER))]
        for own in filter(None, (runner.sampler, runner.rejection_sampler)):
            if type(own) not in known:
                raise Unsupported(f"the model brings its own {type(own).__name__}", UNSET)
        return Samplers(runner)
