"""Runs inside a vLLM worker: switches between its sampler and the plugin, and times them."""

import re
import statistics
import time
from itertools import pairwise
from typing import Any

import torch

from specdec_jit._plugins.vllm.drafts import DraftLists

from . import vllm_models

# A kernel that does nothing, launched before and after the sampler to find it in a profile.
_MARKER = "spin_kernel"
# The kernels that turn draft logits into drafts: ours, and vLLM's for sampled and greedy ones.
_DRAWS = re.compile("specdec_propose|gumbel|argmax", re.IGNORECASE)


def use_sampler(runner: Any, variant: str, *mixins: type) -> None:
    """Make a runner whose plugin is active use "stock" or "plugin" from its next request on."""
    for sampler in filter(None, (runner.sampler, runner.rejection_sampler)):
        ours = vars(sampler).get("plugin_class", type(sampler))
        if not ours.__module__.startswith("specdec_jit"):
            raise RuntimeError("The plugin is not active. vLLM's log above says why.")
        sampler.plugin_class = ours
        base = ours if variant == "plugin" else ours.__base__
        sampler.__class__ = type(base.__name__, (*mixins, base), {})


class Probe:
    """A worker extension. It watches the steps in which a given number of requests all decode."""

    model_runner: Any

    def probe_plant_weights(self) -> None:
        runner = self.model_runner
        vllm_models.plant_weights(runner.get_model(), runner.get_draft_model())

    def probe_has_lists(self) -> bool:
        """Whether the drafts come with a sparse q, which vLLM's own sampler cannot verify."""
        return isinstance(getattr(self.model_runner.speculator, "draft_logits", None), DraftLists)

    def probe_start(self, variant: str, requests: int, profiles: bool) -> None:
        calls: list[tuple[float, float] | None] = []

        class Timed:
            def __call__(self, logits: torch.Tensor, batch: Any, *more: Any) -> Any:
                sampler = super().__call__  # type: ignore[misc]
                if batch.has_prefill or len(batch.is_prefilling_np) != requests:
                    calls.append(None)
                    return sampler(logits, batch, *more)
                if profiles:
                    torch.cuda._sleep(1)
                start = time.perf_counter()
                output = sampler(logits, batch, *more)
                calls.append((start, time.perf_counter() - start))
                if profiles:
                    torch.cuda._sleep(1)
                return output

        use_sampler(self.model_runner, variant, Timed)
        self._calls, self._profile = calls, None
        if profiles:
            self._profile = torch.profiler.profile(
                activities=[torch.profiler.ProfilerActivity.CUDA]
            )
            self._profile.start()

    def probe_stop(self) -> dict[str, list[float]]:
        """Return a figure for each watched step."""
        if self._profile is None:
            steps = [1e3 * (b[0] - a[0]) for a, b in pairwise(self._calls) if a and b]
            return {"host_us": [1e6 * call[1] for call in self._calls if call], "step_ms": steps}
        torch.cuda.synchronize()
        self._profile.stop()
        events = _events_on_the_main_stream(self._profile)
        markers = [n for n, (name, _) in enumerate(events) if _MARKER in name]
        calls = [events[a + 1 : b] for a, b in zip(markers[::2], markers[1::2], strict=True)]
        between = [events[a + 1 : b] for a, b in zip(markers[1::2], markers[2::2], strict=False)]
        return {
            "gpu_us": [sum(us for _, us in call) for call in calls],
            "launches": list(map(len, calls)),
            "draft_us": [sum(us for name, us in own if _DRAWS.search(name)) for own in between],
        }


def _events_on_the_main_stream(profile: Any) -> list[tuple[str, float]]:
    """The name and the microseconds of each kernel and copy, in order."""
    on_gpu = torch.autograd.DeviceType.CUDA
    events = [e for e in profile.profiler.kineto_results.events() if e.device_type() == on_gpu]
    stream = statistics.mode(e.device_resource_id() for e in events if _MARKER in e.name())
    events = sorted(
        (e for e in events if e.device_resource_id() == stream), key=lambda e: e.start_ns()
    )
    return [(event.name(), event.duration_ns() / 1e3) for event in events]
