"""The engines that are compared, each in a process of its own.

One engine could not be them all, as the way that it drafts is part of its CUDA graphs.
"""

import argparse
import gc
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from _specdec_jit_plugins import SWITCH

from . import made_up
from .workload import Prompt, Settings, token_ids

# Stock with its defaults, stock with its best lossless options, and the switch alone.
VARIANTS = ("stock", "best", "plugin")

Figures = dict[str, list[float]]


class Engine(Protocol):
    tokenizer: Any

    def generate_and_count(
        self, prompts: list[list[int]], requests: list[Settings], tokens: int
    ) -> tuple[list[list[int]], float]:
        """Return the texts and their tokens a step."""

    def watch(self, requests: int, profiles: bool) -> None:
        """Time the steps in which this many requests all decode."""

    def figures(self) -> Figures:
        """Those of `Stopwatch.stop`, since `watch`."""

    def close(self) -> None: ...


# It also gets a folder for its files, and its variant.
Start = Callable[[argparse.Namespace, Path, str], Engine]


class Turn(NamedTuple):
    prompts: list[Prompt]
    requests: list[Settings]
    tokens: int
    watches_steps: bool = False
    profiles: bool = False


class EngineError(Exception):
    pass


_own: dict[str, Engine] = {}  # of this process


class Lineup:
    """Engines that are running at the same time."""

    def __init__(self, start: Start, args: argparse.Namespace, variants: Sequence[str]) -> None:
        context, self._folder = multiprocessing.get_context("spawn"), tempfile.TemporaryDirectory()
        self._start, self._args = start, args
        self._processes = {variant: ProcessPoolExecutor(1, context) for variant in variants}

    def start(self, variant: str) -> None:
        self._call(variant, _start, self._start, self._args, Path(self._folder.name, variant))

    def take(self, variant: str, turn: Turn) -> Figures:
        return self._call(variant, _take, turn)

    def close(self) -> None:
        for process in self._processes.values():
            with suppress(BrokenExecutor):
                process.submit(_close)
            process.shutdown()
        self._folder.cleanup()

    def _call(self, variant: str, function: Callable[..., Any], *arguments: Any) -> Any:
        result = self._processes[variant].submit(function, variant, *arguments)
        if error := result.exception():
            raise EngineError(f"the {variant} engine has failed with {error!r}") from error
        return result.result()


def _start(variant: str, start: Start, args: argparse.Namespace, folder: Path) -> None:
    os.dup2(2, 1)  # The standard output is for the results.
    os.environ.update(made_up.LOOPBACK | {SWITCH: "require" if variant == "plugin" else "0"})
    folder.mkdir()
    _own[variant] = start(args, folder, variant)
    gc.freeze()  # A full collection would stall whichever turn it fell into.


def _take(variant: str, turn: Turn) -> Figures:
    engine = _own[variant]
    prompts = [token_ids(prompt, engine.tokenizer) for prompt in turn.prompts]
    if turn.watches_steps:
        engine.watch(len(prompts), turn.profiles)
    began = time.perf_counter()
    texts, a_step = engine.generate_and_count(prompts, turn.requests, turn.tokens)
    rate = sum(map(len, texts)) / (time.perf_counter() - began)
    whole = {"tokens_per_s": [rate], "tokens_per_step": [a_step]}
    are_greedy = (own.get("temperature") == 0 for own in turn.requests)
    whole["greedy_texts"] = [hash(tuple(text)) for text in compress(texts, are_greedy)]
    return (engine.figures() if turn.watches_steps else {}) | ({} if turn.profiles else whole)


def _close() -> None:
    for engine in _own.values():
        engine.close()
