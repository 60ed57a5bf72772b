"""Attaches the plugin to each vLLM worker, once that has loaded its model."""

import functools
from typing import Any

from ..._jit.errors import BuildError
from ..._ops.drafter_heads import Heads
from ..core import ranks
from ..core.settings import KEEP, keep_setting
from . import port, trial
from .port import VLLM
from .sampler import Plugin


@functools.cache
def register() -> None:
    try:
        port.after_each_worker_starts(_watch)
        port.copy_variables_to_ray_workers("SPECDEC_JIT_")
    except Exception as error:
        VLLM.decline(VLLM.explain(error))


def _watch(wrapper: Any) -> None:
    keep = keep_setting()
    try:
        worker = port.Worker(wrapper)
        speculator = worker.speculator() if keep else None
        worker.after_loading(lambda: _attach(worker, speculator))
    except Exception as error:
        return VLLM.decline(VLLM.explain(error))
    ranks.call_roll(worker.groups, f"with {KEEP}={keep}")
    if speculator is not None:
        speculator.postpone_cache()


def _attach(worker: port.Worker, speculator: port.Speculator | None) -> None:
    """Replace the worker's samplers. All that can fail comes before the first change.

    Raises:
        BuildError: if the kernels are neither prebuilt nor can be compiled, which ends start-up.
    """
    plugin, refusal = None, ""
    try:
        plugin = _plugin_for(worker, speculator)
    except BuildError:
        raise
    except Exception as error:
        refusal = VLLM.explain(error)
    if refusal := ranks.common_refusal(worker.groups, refusal, plugin.work if plugin else ""):
        VLLM.decline(refusal)
    elif plugin is not None:
        plugin.install()
        worker.after_warm_up(lambda: _begin_serving(worker, plugin))
    if speculator is not None:
        with worker.own_memory():
            speculator.restore_cache()


def _plugin_for(worker: port.Worker, speculator: port.Speculator | None) -> Plugin | None:
    samplers = worker.samplers()
    if samplers is None:
        return None
    is_asked = speculator is not None and speculator.is_waiting_for_cache()
    draws = is_asked or (speculator is not None and not speculator.needs_argmax)
    processors = worker.draft_processors() if (keep := keep_setting()) else None
    heads = Heads(
        VLLM.log, max(keep, processors.least_keep if processors else 0), worker.own_memory
    )
    is_tested = VLLM.is_tested()
    with worker.own_memory():
        plugin = Plugin(samplers, speculator if draws else None, processors, heads)
    # A release that was asked for the argmax may take it somewhere that we do not see.
    plugin.slots.trusts_lists = is_asked or is_tested
    if not is_tested:
        trial.compare(plugin, is_asked or samplers.has_dense_cache)
    return plugin


def _begin_serving(worker: port.Worker, plugin: Plugin) -> None:
    plugin.end_warm_up()
    if worker.is_first_rank or worker.has_own_requests():
        plugin.counters.begin(VLLM.log, plugin.faults.count, plugin.teacher)
    if worker.is_first_rank:
        VLLM.announce(plugin.work + plugin.heads.work())
