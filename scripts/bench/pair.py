"""A stock engine and one with the plugin, on one GPU and each in a process of its own.

One engine could not be both, as the drafter's head is part of its CUDA graphs.
"""

import argparse
import gc
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Protocol

from specdec_jit._plugins.core.settings import KEEP

VARIANTS = ("stock", "plugin")


class Engine(Protocol):
    def watch(self, variant: str, requests: int, profiles: bool) -> None:
        """Use this variant's sampler, and time the steps in which this many requests all decode."""

    def generate_and_count(
        self, prompts: list[list[int]], requests: list[dict[str, Any]], tokens: int
    ) -> float:
        """Return the tokens that a request has got in a step. The settings have vLLM's names."""

    def figures(self) -> dict[str, list[float]]:
        """Those of `Stopwatch.stop`, since `watch`."""

    def close(self) -> None: ...


Start = Callable[[argparse.Namespace, Path], Engine]  # The folder is for its files.

_own: dict[str, Engine] = {}  # of this process


class Pair:
    def __init__(self, start: Start, args: argparse.Namespace) -> None:
        context, self._folder = multiprocessing.get_context("spawn"), tempfile.TemporaryDirectory()
        self._processes = {variant: ProcessPoolExecutor(1, context) for variant in VARIANTS}
        starts = []
        for variant, process in self._processes.items():
            starts.append(process.submit(_start, variant, start, args, Path(self._folder.name)))
            if not args.start_together and starts[-1].exception():
                break
        if error := next(filter(None, [own.exception() for own in starts]), None):
            self.close()
            raise error

    def turn(self, variant: str, *arguments: Any) -> dict[str, list[float]]:
        return self._processes[variant].submit(_turn, variant, *arguments).result()

    def close(self) -> None:
        for process in self._processes.values():
            process.submit(_close)
            process.shutdown()
        self._folder.cleanup()


def _start(variant: str, start: Start, args: argparse.Namespace, folder: Path) -> None:
    """The stock one has the plugin too, switched off, so that the same probe can time it."""
    if variant == "stock":
        os.environ[KEEP] = "0"
    (folder / variant).mkdir()
    _own[variant] = start(args, folder / variant)
    gc.freeze()  # A full collection would stall whichever turn it fell into.


def _turn(
    variant: str, prompts: list[list[int]], requests: list[Any], tokens: int, profiles: bool
) -> dict[str, list[float]]:
    engine = _own[variant]
    engine.watch(variant, len(prompts), profiles)
    began = time.perf_counter()
    a_step = engine.generate_and_count(prompts, requests, tokens)
    rate = len(prompts) * tokens / (time.perf_counter() - began)
    return engine.figures() | (
        {} if profiles else {"tokens_per_s": [rate], "tokens_per_step": [a_step]}
    )


def _close() -> None:
    for engine in _own.values():
        engine.close()
