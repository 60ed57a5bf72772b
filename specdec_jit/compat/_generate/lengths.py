"""Decides, draft by draft, whether one more is worth its cost.

A text's decisions depend only on its own earlier steps and on its drafts so far, never on the
target's logits or coins for this step. So the text stays exact, and independent of its neighbours.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

# What each earlier step counts for, relative to the one after it.
_MEMORY = 0.9
# The doubt that is left about a draft of which the drafter is sure.
_LEAST_DOUBT = 0.1


class Costs(NamedTuple):
    """As shares of the target's pass over one token."""

    start: float  # of having any drafts in a step
    draft: float  # of each

    @classmethod
    def on(cls, device: torch.device, drafter: float = 0.0) -> "Costs":
        """`drafter` is the estimate for a draft model's pass.

        A CPU multiplies by one row as fast as it reads the weights, and by several far more slowly.
        """
        start, row = (0.8, 0.06) if device.type == "cpu" else (0.0, 0.01)
        # A drafter as large as its target must be cheaper in a way that its size does not show.
        return cls(start, row + (drafter if drafter < 1 else 0.4))


class Length:
    """For one text.

    A draft is taken to fail with a chance that is proportional to the drafter's doubt about it, by
    a factor that is learned. Both estimates fall back to a hopeful prior while nothing is drafted,
    so drafting is tried again after a while.
    """

    def __init__(self, costs: Costs) -> None:
        self._costs = costs
        self._judged = self._failed = self._doubt = 0.0
        self._tokens = self._time = 1.0
        self._doubts: list[float] = []
        self._reach = 1.0  # the chance that all of this step's drafts stand

    def wants(self, room: int, confidence: Callable[[int], float] | None = None) -> bool:
        """Whether some of up to `room` more drafts add more tokens than their time would.

        `confidence(n)` is that of the draft n places further on, if it is known in advance.
        """
        usual, rate = 1 - (self._failed + 0.2) / (self._judged + 2), self._tokens / self._time
        gain, reach = -rate * self._costs.start * (not self._doubts), self._reach
        for ahead in range(room):
            reach *= self._chance(confidence(ahead)) if confidence else usual
            if reach <= rate * self._costs.draft:
                break
            if (gain := gain + reach - rate * self._costs.draft) > 0:
                return True
        return False

    def add(self, confidence: float) -> None:
        self._reach *= self._chance(confidence)
        self._doubts.append(1 - confidence + _LEAST_DOUBT)

    def learn(self, accepted: int) -> None:
        """End a step. The drafts after the first that failed say nothing."""
        judged = self._doubts[: accepted + 1]
        self._judged = _MEMORY * self._judged + len(judged)
        self._failed = _MEMORY * self._failed + (accepted < len(self._doubts))
        self._doubt = _MEMORY * self._doubt + sum(judged)
        self._tokens = _MEMORY * self._tokens + accepted + 1
        spent = self._costs.start * bool(self._doubts) + self._costs.draft * len(self._doubts)
        self._time = _MEMORY * self._time + 1 + spent
        self._doubts, self._reach = [], 1.0

    def _chance(self, confidence: float) -> float:
        factor = (self._failed + 0.6) / (self._doubt + 1)
        return max(1 - factor * (1 - confidence + _LEAST_DOUBT), 0)


def learn_from(lengths: list[Length], path: torch.Tensor) -> None:
    """`path` has the accepted nodes of each text, from the root, and is padded with -1."""
    for own, nodes in zip(lengths, path.tolist() if lengths else [], strict=True):
        own.learn(sum(node > 0 for node in nodes))
