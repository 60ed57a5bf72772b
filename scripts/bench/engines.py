"""Times an engine's own sampler and the plugin in turns, for benchmark_{vllm,sglang}.py."""

import argparse
import gc
import json
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import cycle, islice, product
from pathlib import Path
from typing import Any, Protocol

from . import made_up

FILTERED = {"temperature": 0.7, "top_k": 20, "top_p": 0.9}
GREEDY = {"temperature": 0.0}
PENALTIES = {"presence_penalty": 0.5, "repetition_penalty": 1.1}
LOGPROBS = {"logprobs": 5}

# Each gives the settings of all requests, further ones for some, and the step between those.
SETTINGS: dict[str, tuple[dict[str, Any], dict[str, Any], int]] = {
    "top-k+p": (FILTERED, {}, 1),
    "greedy": (GREEDY, {}, 1),
    "temperature": ({"temperature": 0.7}, {}, 1),
    "top-p": ({"temperature": 1.0, "top_p": 0.95}, {}, 1),
    "min-p": ({"temperature": 1.0, "min_p": 0.05}, {}, 1),
    "penalised": (FILTERED, PENALTIES, 1),
    "penalised, 1 in 16": (FILTERED, PENALTIES, 16),
    "penalised greedy": (GREEDY, PENALTIES, 1),
    "logprobs": (FILTERED, LOGPROBS, 1),
    "logprobs, 1 in 16": (FILTERED, LOGPROBS, 16),
    "logprobs greedy, 1 in 2": (GREEDY, LOGPROBS, 2),
}
VARIANTS = ("stock", "plugin")
Figure = tuple[str, str, list[float]]  # the variant, the column, and its values
COLUMNS = {
    "gpu_us": "{:.1f}",
    "draft_us": "{:.1f}",
    "launches": "{:.0f}",
    "host_us": "{:.0f}",
    "step_ms": "{:.2f}",
    "tokens_per_s": "{:.0f}",
}


class Engine(Protocol):
    variants: tuple[str, ...]

    def watch(self, variant: str, requests: int, profiles: bool) -> None:
        """Switch to a variant, and time the steps in which this many requests all decode."""

    def generate(
        self, prompts: list[list[int]], requests: list[dict[str, Any]], tokens: int
    ) -> Any:
        """The settings have vLLM's names."""

    def figures(self) -> dict[str, list[float]]:
        """Those of `Stopwatch.stop`, since `watch`."""


def run_turns(
    engine: Engine, case: tuple[str, int], tokens: int, rounds: int = 1, profiles: bool = False
) -> Iterator[Figure]:
    """Generate with each variant in each round. They alternate in going first, as clocks drift."""
    setting, batch = case
    common, special, step = SETTINGS[setting]
    requests = [common | (special if n % step == 0 else {}) for n in range(batch)]
    variants = engine.variants
    for variant in islice(cycle(variants + variants[::-1]), rounds * len(variants)):
        engine.watch(variant, batch, profiles)
        start = time.perf_counter()
        engine.generate(made_up.prompts(batch, 32), requests, tokens)
        if not profiles:
            yield variant, "tokens_per_s", [batch * tokens / (time.perf_counter() - start)]
        for name, values in engine.figures().items():
            yield variant, name, values


def report(engine: Engine, args: argparse.Namespace) -> None:
    gc.freeze()  # A full collection would stall whichever turn it fell into.
    cases = list(product(filter(re.compile(args.only).search, SETTINGS), args.batches))
    figures: dict[tuple[Any, ...], list[float]] = defaultdict(list)
    # The profiler comes last, as launches stay slower in a process once it has run there.
    for profiles, rounds in ((False, args.rounds), (True, 1)):
        for case in cases:
            if not profiles:
                list(run_turns(engine, case, 8))  # warms up
            for variant, name, values in run_turns(engine, case, args.tokens, rounds, profiles):
                figures[case, variant, name] += values

    variants = engine.variants
    print(f"{' / '.join(variants):32}", *(f"{name:>16}" for name in COLUMNS))
    rows = {}
    for case in cases:
        row = {
            name: {variant: statistics.median(figures[case, variant, name]) for variant in variants}
            for name in COLUMNS
        }
        rows[label := f"{case[0]} B={case[1]}"] = row
        cells = (" / ".join(map(COLUMNS[name].format, pair.values())) for name, pair in row.items())
        print(f"{label:32}", *(f"{cell:>16}" for cell in cells), flush=True)
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1))


def parser(description: str) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    model = made.add_mutually_exclusive_group(required=True)
    model.add_argument("--model", help="a name or a folder, as the engine takes it")
    model.add_argument("--made-up", choices=made_up.SHAPES, help="made-up weights, 3 drafts")
    made.add_argument(
        "--engine", type=json.loads, default={}, help="more of the engine's arguments, as JSON"
    )
    made.add_argument("--batches", type=int, nargs="+", default=[1, 32, 128])
    made.add_argument("--only", default="", metavar="REGEX", help=f"of {'; '.join(SETTINGS)}")
    made.add_argument("--tokens", type=int, default=96, help="that each request generates")
    made.add_argument("--rounds", type=int, default=4, help="timed turns of each variant")
    made.add_argument("--json", type=Path, help="also write the figures here")
    return made
