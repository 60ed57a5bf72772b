#!/usr/bin/env python3
"""Time vLLM's own sampler beside the specdec_jit plugin, in one running engine.

    benchmark_vllm.py --model Qwen/Qwen3-8B --engine '{"speculative_config": {...}}'
    benchmark_vllm.py --made-up 8b

docs/performance.md has the method.
"""

import argparse
import gc
import json
import os
import re
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import cycle, islice, product
from pathlib import Path
from typing import Any

from bench import vllm_models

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


def start_engine(args: argparse.Namespace, folder: Path) -> Any:
    os.environ.update(vllm_models.LOOPBACK, SPECDEC_JIT_PLUGIN="1")
    from vllm import LLM

    model = vllm_models.engine_arguments(args.made_up, folder) if args.made_up else {}
    options = {"model": args.model, "max_num_seqs": max(args.batches)} | model
    for name, value in args.engine.items():
        options[name] = options.get(name, {}) | value if isinstance(value, dict) else value
    llm = LLM(**options, worker_extension_cls="bench.vllm_probe.Probe")
    if args.made_up:
        llm.collective_rpc("probe_plant_weights")
    gc.freeze()  # A full collection would stall whichever turn it fell into.
    return llm


def variants_of(llm: Any) -> tuple[str, ...]:
    return VARIANTS[1:] if llm.collective_rpc("probe_has_lists")[-1] else VARIANTS


def run_turns(
    llm: Any, case: tuple[str, int], tokens: int, rounds: int = 1, profiles: bool = False
) -> Iterator[Figure]:
    """Generate with each variant in each round. They alternate in going first, as clocks drift."""
    from vllm import SamplingParams

    setting, batch = case
    common, special, step = SETTINGS[setting]
    requests = [
        SamplingParams(
            **common, **(special if n % step == 0 else {}), max_tokens=tokens, ignore_eos=True
        )
        for n in range(batch)
    ]
    variants = variants_of(llm)
    for variant in islice(cycle(variants + variants[::-1]), rounds * len(variants)):
        llm.collective_rpc("probe_start", args=(variant, batch, profiles))
        start = time.perf_counter()
        llm.generate(vllm_models.prompts(batch, 32), requests, use_tqdm=False)
        if not profiles:
            yield variant, "tokens_per_s", [batch * tokens / (time.perf_counter() - start)]
        for name, values in llm.collective_rpc("probe_stop")[-1].items():
            yield variant, name, values


def report(llm: Any, args: argparse.Namespace) -> None:
    cases = list(product(filter(re.compile(args.only).search, SETTINGS), args.batches))
    figures: dict[tuple[Any, ...], list[float]] = defaultdict(list)
    # The profiler comes last, as launches stay slower in a process once it has run there.
    for profiles, rounds in ((False, args.rounds), (True, 1)):
        for case in cases:
            if not profiles:
                list(run_turns(llm, case, 8))  # warms up
            for variant, name, values in run_turns(llm, case, args.tokens, rounds, profiles):
                figures[case, variant, name] += values

    variants = variants_of(llm)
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


def parser() -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    model = made.add_mutually_exclusive_group(required=True)
    model.add_argument("--model", help="a name or a folder, as for `vllm serve`")
    model.add_argument("--made-up", choices=vllm_models.SHAPES, help="made-up weights, 3 drafts")
    made.add_argument(
        "--engine", type=json.loads, default={}, help="more arguments of LLM, as JSON"
    )
    made.add_argument("--batches", type=int, nargs="+", default=[1, 32, 128])
    made.add_argument("--only", default="", metavar="REGEX", help=f"of {'; '.join(SETTINGS)}")
    made.add_argument("--tokens", type=int, default=96, help="that each request generates")
    made.add_argument("--rounds", type=int, default=4, help="timed turns of each variant")
    made.add_argument("--json", type=Path, help="also write the figures here")
    return made


if __name__ == "__main__":
    arguments = parser().parse_args()
    with tempfile.TemporaryDirectory() as configurations:
        report(start_engine(arguments, Path(configurations)), arguments)
