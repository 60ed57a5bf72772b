"""What a plugin tells an operator about its work: as Prometheus metrics, or else in the log.

A step only adds to numbers on the host. A timer that the step starts publishes them a little later,
so that the last steps before a pause are not left out.
"""

import collections
import logging
import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from .drafts import Teacher
from .mirror import Mirror

# The routes, by who turns a request's logits into tokens.
PLUGIN = "plugin"
MIXED = "mixed"  # The engine edits or scores the logits, and the plugin draws the tokens.
ENGINE = "engine"

# With this variable, an engine's /metrics also has the metrics of its other processes.
_SHARED_METRICS = "PROMETHEUS_MULTIPROC_DIR"


class Totals(NamedTuple):
    """Since start-up. All count steps of requests, except the scales."""

    routes: dict[str, int]
    flagged: int
    reached: list[int]  # For each n from 0, the steps in which at least n drafts were accepted.
    scales: list[float]  # of the draft temperature, by position


class Counters:
    def __init__(self) -> None:
        self.routes = dict.fromkeys((PLUGIN, MIXED, ENGINE), 0)
        self.accepted: collections.Counter[int] = collections.Counter()  # steps, by their drafts
        self._outlet: _LogLine | _Metrics | None = None
        self._is_timer_set = False

    def begin(
        self, log: logging.Logger, flagged: Callable[[], int], teacher: Teacher | None
    ) -> None:
        """Forget the warm-up, and publish from now on. One rank does that for each request."""
        self.routes.update(dict.fromkeys(self.routes, 0))
        self.accepted.clear()
        self._flagged = flagged
        self._scales = Mirror(lambda: teacher.tuner.scales) if teacher else None
        self._outlet = _Metrics() if os.environ.get(_SHARED_METRICS) else _LogLine(log)

    def add(self, route: str, requests: int) -> None:
        self.routes[route] += requests
        if self._outlet is None or self._is_timer_set:
            return
        self._is_timer_set = True
        if self._scales is not None:
            self._scales.refresh()
        timer = threading.Timer(self._outlet.SECONDS, self._publish, [self._outlet])
        timer.daemon = True
        timer.start()

    def totals(self) -> Totals:
        accepted = dict(self.accepted)
        positions = range(max(accepted, default=-1) + 1)
        reached = [sum(steps for n, steps in accepted.items() if n >= least) for least in positions]
        scales = self._scales.values.tolist() if self._scales else []
        return Totals(dict(self.routes), self._flagged(), reached, scales)

    def _publish(self, outlet: "_LogLine | _Metrics") -> None:
        self._is_timer_set = False
        outlet.publish(self.totals())


class _LogLine:
    SECONDS = 10.0

    def __init__(self, log: logging.Logger) -> None:
        self._log = log.getChild("counters")

    def publish(self, totals: Totals) -> None:
        routes = ", ".join(f"{route} {steps}" for route, steps in totals.routes.items())
        parts = [f"request steps by route: {routes}", f"flagged: {totals.flagged}"]
        if rates := [f"{steps / totals.reached[0]:.3f}" for steps in totals.reached[1:]]:
            parts.append(f"acceptance rate by position: {', '.join(rates)}")
        if scales := [f"{scale:.2f}" for scale in totals.scales]:
            parts.append(f"draft temperature scale by position: {', '.join(scales)}")
        self._log.info("specdec_jit since start-up: %s", "; ".join(parts))


class _Metrics:
    """Both engines depend on prometheus_client, which writes these to the shared folder."""

    SECONDS = 1.0

    def __init__(self) -> None:
        from prometheus_client import Counter, Gauge

        def counter(name: str, meaning: str, *labels: str) -> Any:
            return Counter(f"specdec_jit:{name}", meaning, labels, registry=None)

        self._routes = counter("request_steps", "Steps of requests, by who served them.", "route")
        self._flagged = counter("flagged_steps", "Steps of requests with broken inputs.")
        self._reached = counter(
            "steps_accepting", "Steps of requests that accepted at least so many drafts.", "drafts"
        )
        self._scales = Gauge(
            "specdec_jit:draft_temperature_scale",
            "The tuned temperature of each draft, over the request's own.",
            ["position"],
            registry=None,
            multiprocess_mode="mostrecent",
        )
        self._published: collections.Counter[Any] = collections.Counter()

    def publish(self, totals: Totals) -> None:
        counts = {self._routes.labels(route): steps for route, steps in totals.routes.items()}
        counts |= {self._reached.labels(n): steps for n, steps in enumerate(totals.reached)}
        for counter, total in (counts | {self._flagged: totals.flagged}).items():
            counter.inc(max(total - self._published[counter], 0))
            self._published[counter] = total
        for position, scale in enumerate(totals.scales):
            self._scales.labels(position).set(scale)
