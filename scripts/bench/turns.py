"""Times several loops in short turns, so that a host whose speed drifts slows all of them alike."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class Turns:
    """Each loop has a thread. One runs at a time, and the others wait in line."""

    def __init__(self) -> None:
        self._line: deque[list[float]] = deque()  # the seconds of each one's turns so far
        self._has_moved, self._began = threading.Condition(), 0.0

    @contextmanager
    def taken(self) -> Iterator[list[float]]:
        """Yield the seconds of this thread's turns, which are complete afterwards."""
        seconds: list[float] = []
        self._await_turn(seconds)
        try:
            yield seconds
        finally:
            self._end_turn()

    def give_way(self) -> None:
        self._await_turn(self._end_turn())

    def _await_turn(self, seconds: list[float]) -> None:
        with self._has_moved:
            self._line.append(seconds)
            self._has_moved.wait_for(lambda: self._line[0] is seconds)
        self._began = time.perf_counter()

    def _end_turn(self) -> list[float]:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        with self._has_moved:
            (seconds := self._line.popleft()).append(time.perf_counter() - self._began)
            self._has_moved.notify_all()
        return seconds
