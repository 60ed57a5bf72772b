"""Times stock engines and one with the plugin in turns, for benchmark_{vllm,sglang}.py."""

import argparse
import json
import math
import operator
import re
import statistics
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import cycle, islice, product
from pathlib import Path
from typing import Any

from . import made_up
from .lineup import VARIANTS, Lineup, Start

FILTERED = {"temperature": 0.7, "top_k": 20, "top_p": 0.9}
GREEDY = {"temperature": 0.0}
PENALTIES = {"presence_penalty": 0.5, "repetition_penalty": 1.1}
LOGPROBS = {"logprobs": 5}

# Each gives the settings of all requests, further ones for some, and the step between those.
SETTINGS: dict[str, tuple[dict[str, Any], dict[str, Any], int]] = {
    "top-k+p": (FILTERED, {}, 1),
    "chat": (FILTERED | {"top_p": 0.8}, {}, 1),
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
Case = tuple[str, int]  # a setting and a batch size
Figure = tuple[str, str, list[float]]  # the variant, the column, and its values
COLUMNS = {
    "gpu_us": "{:.1f}",
    "launches": "{:.0f}",
    "host_us": "{:.0f}",
    "step_ms": "{:.2f}",
    "tokens_per_step": "{:.3f}",
    "tokens_per_s": "{:.0f}",
    "short_tokens_per_s": "{:.0f}",
}
_THROUGHPUTS = "tokens_per_s", "short_tokens_per_s"
_PROFILED_TOKENS = 32


def run_turns(
    lineup: Lineup,
    args: argparse.Namespace,
    case: Case,
    tokens: int,
    rounds: int = 1,
    profiles: bool = False,
) -> Iterator[Figure]:
    """Generate with each variant in each round. Their order alternates, as clocks drift."""
    (setting, batch), variants = case, args.variants
    common, special, step = SETTINGS[setting]
    requests = [common | (special if n % step == 0 else {}) for n in range(batch)]
    prompts = [*islice(cycle(args.prompts or made_up.prompts(batch, 32)), batch)]
    for variant in islice(cycle(variants + variants[::-1]), rounds * len(variants)):
        for name, values in lineup.turn(variant, prompts, requests, tokens, profiles).items():
            yield variant, name, values


def gain(stock: list[float], ours: list[float]) -> tuple[float, float]:
    """In percent: the mean over the rounds, and its standard error."""
    gains = [100 * (own / theirs - 1) for theirs, own in zip(stock, ours, strict=True)]
    return statistics.mean(gains), statistics.stdev(gains) / len(gains) ** 0.5


def measure(lineup: Lineup, args: argparse.Namespace) -> dict[Case, dict[str, Any]]:
    """Return each case's values, by column and then by variant."""
    cases = list(product(filter(re.compile(args.only).search, SETTINGS), args.batches))
    figures: dict[Case, dict[str, Any]] = {
        case: {name: {variant: [] for variant in args.variants} for name in (*COLUMNS, "texts")}
        for case in cases
    }
    for case in cases:
        turns = partial(run_turns, lineup, args, case)
        list(turns(8))  # warms up
        for variant, name, values in turns(args.tokens, args.rounds):
            figures[case][name][variant] += values
        for variant, name, values in turns(args.short_tokens, 2 * args.rounds):
            figures[case]["short_tokens_per_s"][variant] += values * (name == "tokens_per_s")
    # The profiler comes last, as launches stay slower in a process once it has run there.
    for case in cases:
        for variant, name, values in run_turns(lineup, args, case, _PROFILED_TOKENS, profiles=True):
            figures[case][name][variant] += values
    return figures


def report(start: Start, args: argparse.Namespace) -> None:
    with closing(Lineup(start, args)) as lineup:
        figures = measure(lineup, args)
    rows = {f"{setting} B={batch}": row for (setting, batch), row in figures.items()}
    if args.json:
        args.json.write_text(json.dumps(rows))
    first, last = args.variants[0], args.variants[-1]
    print(
        f"{' / '.join(args.variants):32}",
        *(f"{name:>24}" for name in COLUMNS),
        f"  gains over {first}, %",
    )
    for label, row in rows.items():
        medians = {name: map(_median, row[name].values()) for name in COLUMNS}
        cells = [" / ".join(map(form.format, medians[name])) for name, form in COLUMNS.items()]
        if args.rounds > 1:
            gains = (gain(row[name][first], row[name][last]) for name in _THROUGHPUTS)
            cells += [f"{mean:+.1f} ± {error:.1f}" for mean, error in gains]
        if "greedy" in label:
            same = list(map(operator.eq, row["texts"][first], row["texts"][last]))
            cells.append(f"{sum(same)} of {len(same)} texts equal")
        print(f"{label:32}", *(f"{cell:>24}" for cell in cells), flush=True)


def _median(values: list[float]) -> float:
    """A short turn may have no step in which all its requests decode."""
    return statistics.median(values) if values else math.nan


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
    made.add_argument(
        "--start-together", action="store_true", help="for engines whose KV cache has a fixed size"
    )
    made.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    made.add_argument(
        "--prompts",
        type=lambda name: json.loads(Path(name).read_text()),
        metavar="FILE",
        help="lists of token ids, as JSON; by default random ones",
    )
    made.add_argument("--batches", type=int, nargs="+", default=[1, 32, 128])
    made.add_argument("--only", default="", metavar="REGEX", help=f"of {'; '.join(SETTINGS)}")
    made.add_argument("--tokens", type=int, default=96, help="that each request generates")
    made.add_argument(
        "--short-tokens", type=int, default=16, help="the same, in twice as many further turns"
    )
    made.add_argument("--rounds", type=int, default=4, help="timed turns of each variant")
    made.add_argument("--json", type=Path, help="also write every measured value here")
    return made
