"""Runs inside a vLLM worker: switches between its sampler and the plugin, and times them."""

from typing import Any

import torch

from specdec_jit._plugins.vllm.port.batch import DraftLists

from . import made_up
from .stopwatch import Stopwatch


class _WithoutLists:
    """vLLM's own sampler cannot read the plugin's lists, so it takes such drafts as fixed."""

    def __call__(self, logits: torch.Tensor, batch: Any, *caches: Any) -> Any:
        dense = (cache for cache in caches if not isinstance(cache, DraftLists))
        return super().__call__(logits, batch, *dense)  # type: ignore[misc]


def use_sampler(runner: Any, variant: str, *mixins: type) -> None:
    """Make a runner whose plugin is active use "stock" or "plugin" from its next request on."""
    for sampler in filter(None, (runner.sampler, runner.rejection_sampler)):
        ours = vars(sampler).get("plugin_class", type(sampler))
        if not ours.__module__.startswith("specdec_jit"):
            raise RuntimeError("The plugin is not active. vLLM's log above says why.")
        sampler.plugin_class = ours
        bases = (ours,) if variant == "plugin" else (_WithoutLists, ours.__base__)
        sampler.__class__ = type(ours.__name__, (*mixins, *bases), {})


class Probe:
    """A worker extension. It watches the steps in which a given number of requests all decode."""

    model_runner: Any

    def probe_plant_weights(self) -> None:
        runner = self.model_runner
        made_up.plant_weights(runner.get_model(), runner.get_draft_model())
        made_up.follow_weights(runner.sampler.specdec_jit.heads)

    def probe_has_lists(self) -> bool:
        """Whether the drafts come with a sparse q, which vLLM's own sampler cannot read."""
        return isinstance(getattr(self.model_runner.speculator, "draft_logits", None), DraftLists)

    def probe_start(self, variant: str, requests: int, profiles: bool) -> None:
        self._stopwatch = stopwatch = Stopwatch(profiles)

        class Timed:
            def __call__(self, logits: torch.Tensor, batch: Any, *more: Any) -> Any:
                stopwatch.begin(not batch.has_prefill and len(batch.is_prefilling_np) == requests)
                output = super().__call__(logits, batch, *more)  # type: ignore[misc]
                stopwatch.end()
                return output

        use_sampler(self.model_runner, variant, Timed)

    def probe_stop(self) -> dict[str, list[float]]:
        return self._stopwatch.stop()
