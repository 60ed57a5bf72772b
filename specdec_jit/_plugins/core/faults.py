"""Warns about the requests that a kernel has flagged."""

import logging
import time

from ..._types.result import Status

_SECONDS_BETWEEN_WARNINGS = 1.0


class FaultLog:
    def __init__(self, log: logging.Logger) -> None:
        self._log, self._quiet_until = log, 0.0

    def takes_turn(self) -> bool:
        """True at most once a second."""
        if (now := time.monotonic()) < self._quiet_until:
            return False
        self._quiet_until = now + _SECONDS_BETWEEN_WARNINGS
        return True

    def warn(self, count: int, status: int, whose: str = "") -> None:
        self._log.warning(
            "specdec_jit has flagged %d steps of requests so far. The flags are %s%s. A NaN "
            "in the logits counts as an impossible token, and a row with no other emits id 0.",
            count,
            "|".join(name for name, flag in Status.__members__.items() if flag & status),
            whose,
        )
