"""Runs inside an engine's worker, and times the way from logits to tokens in each step."""

import statistics
import time
from itertools import pairwise
from typing import Any

import torch

# A kernel that does nothing, launched before and after the sampler to find it in a profile.
_MARKER = "spin_kernel"


class Stopwatch:
    """It measures either the host's time or, with the profiler, the GPU's."""

    def __init__(self, profiles: bool) -> None:
        self._calls: list[tuple[float, float] | None] = []
        self._began: float | None = None
        self._profile = None
        if profiles:
            self._profile = torch.profiler.profile(
                activities=[torch.profiler.ProfilerActivity.CUDA]
            )
            self._profile.start()

    def begin(self, is_watched: bool) -> None:
        if is_watched and self._profile:
            torch.cuda._sleep(1)
        self._began = time.perf_counter() if is_watched else None

    def end(self) -> None:
        if self._began is None:
            return self._calls.append(None)
        self._calls.append((self._began, time.perf_counter() - self._began))
        if self._profile:
            torch.cuda._sleep(1)

    def stop(self) -> dict[str, list[float]]:
        """Return a figure for each watched step."""
        if self._profile is None:
            steps = [1e3 * (b[0] - a[0]) for a, b in pairwise(self._calls) if a and b]
            return {"host_us": [1e6 * call[1] for call in self._calls if call], "step_ms": steps}
        torch.cuda.synchronize()
        self._profile.stop()
        events = _events_on_the_main_stream(self._profile)
        markers = [n for n, (name, _) in enumerate(events) if _MARKER in name]
        calls = [events[a + 1 : b] for a, b in zip(markers[::2], markers[1::2], strict=True)]
        return {
            "gpu_us": [sum(us for _, us in call) for call in calls],
            "launches": list(map(len, calls)),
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
