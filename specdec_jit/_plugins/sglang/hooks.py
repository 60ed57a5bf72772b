"""Registers the plugin's hooks, which only call SGLang's own functions until a scheduler starts."""

import functools
from typing import Any

from ..._jit.errors import BuildError
from ..._ops.drafter_heads import Heads
from ..core import ranks
from ..core.drafts import drafting_work
from ..core.settings import KEEP, keep_setting
from . import port, trial
from .accepts import Plugin
from .drafts import Drafter
from .port import SGLANG


@functools.cache
def register() -> Plugin | None:
    """Return the plugin, or None if it has declined. SGLang applies the hooks afterwards."""
    try:
        plugin = Plugin(port.Release())
        port.before_and_after_start(_call_roll, functools.partial(_start, plugin))
        port.around(port.ADJUST, plugin.adjust)
        port.around(port.STAGES, plugin.run_stages)
        port.around(port.COMMIT, plugin.commit)
        for name in port.ACCEPTS:
            port.around(name, functools.partial(plugin.accept, name))
    except Exception as error:
        SGLANG.decline(SGLANG.explain(error))
        return None
    return plugin


def _call_roll(scheduler: Any) -> None:
    try:
        groups = port.Server(scheduler).groups
    except Exception:
        return  # `_start` reports it
    ranks.call_roll(groups, f"with {KEEP}={keep_setting()}")


def _start(plugin: Plugin, scheduler: Any) -> None:
    """This comes before SGLang sizes its KV cache and captures its graphs.

    Raises:
        BuildError: if the kernels are neither prebuilt nor can be compiled, which ends start-up.
    """
    try:
        server = port.Server(scheduler)
    except Exception as error:
        return SGLANG.decline(SGLANG.explain(error))
    refusal, target = "", None
    try:
        target = prepare(plugin, server)
    except BuildError:
        raise
    except Exception as error:
        refusal = SGLANG.explain(error)
    refusal = ranks.common_refusal(server.groups, refusal, "")
    plugin.is_active = not refusal
    if refusal:
        SGLANG.decline(refusal)
    elif server.verifies():
        if target is not None:
            target.install()
        plugin.heads = heads = Heads(SGLANG.log, keep_setting())
        if processors := server.draft_processors() if keep_setting() else None:
            processors.install(heads)
        take_over = functools.partial(_take_over_drafting, plugin, server, processors, heads)
        server.around_warm_up(take_over, lambda: _begin_serving(plugin, server, heads))


def _take_over_drafting(
    plugin: Plugin, server: port.Server, processors: port.DraftProcessors | None, heads: Heads
) -> None:
    found = server.drafting(processors) if keep_setting() else None
    if ranks.common_refusal(server.groups, "", str(found is None)) or found is None:
        return
    drafting, pool = found
    plugin.drafter = drafter = Drafter(
        pool, drafting.nodes, drafting.target_ids, server.is_seeded(), SGLANG.is_tested()
    )
    plugin.warm_up_drafts(drafter, server)
    pool.watch_admissions(drafter.admit)
    drafting.install(drafter, heads)


def _begin_serving(plugin: Plugin, server: port.Server, heads: Heads) -> None:
    plugin.forget_route()
    if server.has_own_requests():
        assert plugin.faults is not None
        teacher = plugin.drafter.teacher if plugin.drafter else None
        plugin.counters.begin(SGLANG.log, plugin.faults.count, teacher)
        server.watch_acceptance(plugin.counters.accepted.update)
    if server.is_first_rank:
        draws = plugin.drafter is not None
        SGLANG.announce(drafting_work(draws, tunes=draws) + heads.work())


def prepare(plugin: Plugin, server: port.Server) -> port.TargetProcessors | None:
    """Raises whatever makes the plugin decline this server, and changes nothing in it."""
    server.check()
    plugin.release.check_options()
    if not server.verifies():
        return None
    is_tested, target = SGLANG.is_tested(), server.target_processors()
    plugin.scoring = port.Scoring() if is_tested else None
    plugin.narrow_dtype = target and target.dtype
    plugin.warm_up(server)
    if not is_tested:
        trial.compare(plugin, server)
    return target
