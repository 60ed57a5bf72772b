"""The engines that are compared, on one GPU and each in a process of its own.

One engine could not be them all, as the way that it drafts is part of its CUDA graphs.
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

# Stock with its defaults, stock with its best lossless options, and the switch alone.
VARIANTS = ("stock", "best", "plugin")


class Engine(Protocol):
    def watch(self, variant: str, requests: int, profiles: bool) -> None:
        """Use this variant's sampler, and time the steps in which this many requests all decode."""

    def generate_and_count(
        self, prompts: list[list[int]], requests: list[dict[str, Any]], tokens: int
    ) -> tuple[list[list[int]], float]:
        """Return the texts and their tokens a step. The settings have vLLM's names."""

    def figures(self) -> dict[str, list[float]]:
        """Those of `Stopwatch.stop`, since `watch`."""

    def close(self) -> None: ...


Start = Callable[
    [argparse.Namespace, Path, str], Engine
]  # with a folder for its files, and its variant

_own: dict[str, Engine] = {}  # of this process


class Lineup:
    def __init__(self, start: Start, args: argparse.Namespace) -> None:
        context, self._folder = multiprocessing.get_context("spawn"), tempfile.TemporaryDirectory()
        self._processes = {variant: ProcessPoolExecutor(1, context) for variant in args.variants}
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
    """The stock ones have the plugin too, switched off, so that the same probe can time them."""
    if variant != "plugin":
        os.environ[KEEP] = "0"
    (folder / variant).mkdir()
    _own[variant] = start(args, folder / variant, variant)
    gc.freeze()  # A full collection would stall whichever turn it fell into.


def _turn(
    variant: str, prompts: list[list[int]], requests: list[Any], tokens: int, profiles: bool
) -> dict[str, list[float]]:
    engine = _own[variant]
    engine.watch(variant, len(prompts), profiles)
    began = time.perf_counter()
    texts, a_step = engine.generate_and_count(prompts, requests, tokens)
    rate = len(prompts) * tokens / (time.perf_counter() - began)
    own = {"tokens_per_s": [rate], "tokens_per_step": [a_step]}
    own["texts"] = [hash(tuple(text)) for text in texts]
    return engine.figures() | ({} if profiles else own)


def _close() -> None:
    for engine in _own.values():
        engine.close()
