"""Decides, draft by draft, whether one more is worth its cost.

A text's decisions depend only on its own earlier steps and on its drafts so far, never on the
target's logits or coins for this step. So the text stays exact, and independent of its neighbours.
"""

import torch

# What each earlier step counts for, relative to the one after it.
_MEMORY = 0.9
# The doubt that is left about a draft of which the drafter is sure.
_LEAST_DOUBT = 0.1


class Length:
    """For one text. `cost` is that of a draft, as a share of a pass of the target.

    A draft is taken to fail with a chance that is proportional to the drafter's doubt about it, by
    a factor that is learned. Both estimates fall back to a hopeful prior while nothing is drafted,
    so drafting is tried again after a while.
    """

    def __init__(self, cost: float) -> None:
        self._cost = cost
        self._judged = self._failed = self._doubt = 0.0
        self._tokens = self._time = 1.0
        self._doubts: list[float] = []
        self._reach = 1.0  # the chance that all of this step's drafts stand

    def wants(self, confidence: float | None = None) -> bool:
        """Whether the next draft adds more than its cost would yield at the present rate."""
        if confidence is None:
            chance = 1 - (self._failed + 0.2) / (self._judged + 2)
        else:
            chance = self._chance(confidence)
        return self._reach * chance > self._cost * self._tokens / self._time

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
        self._time = _MEMORY * self._time + 1 + self._cost * len(self._doubts)
        self._doubts, self._reach = [], 1.0

    def _chance(self, confidence: float) -> float:
        factor = (self._failed + 0.6) / (self._doubt + 1)
        return max(1 - factor * (1 - confidence + _LEAST_DOUBT), 0)


def learn_from(lengths: list[Length], path: torch.Tensor) -> None:
    """`path` has the accepted nodes of each text, from the root, and is padded with -1."""
    for own, accepted in zip(lengths, (path > 0).sum(1).tolist(), strict=False):
        own.learn(accepted)
