"""Time an engine without the plugin and with it, on your model and your prompts.

  python -m specdec_jit bench vllm MODEL --prompts chats.jsonl -- --speculative-config '{...}'
  python -m specdec_jit bench sglang MODEL -- --speculative-algorithm EAGLE3 ...

What follows `--` goes to the engine, as after its `serve` command.
"""

import argparse
import json
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

from .._plugins.core.engine import is_installed
from . import made_up, report, sglang, vllm
from .lineup import VARIANTS, EngineError, Lineup, Start, Turn
from .workload import NAMED_SETTINGS, Case, parse_sampling, read_prompts

ENGINES: dict[str, Start] = {"vllm": vllm.Vllm, "sglang": sglang.start}
_WARM_UP_TOKENS, _PROFILED_TOKENS, _RANDOM_PROMPT_TOKENS = 8, 32, 32

Plan = list[tuple[Case, str, Turn, bool]]  # each turn's variant too, and whether it counts


def run(args: argparse.Namespace) -> int:
    """Return the exit status."""
    if not is_installed(args.engine):
        print(f"error: {args.engine} is not installed in this environment", file=sys.stderr)
        return 1
    try:
        results = measure(ENGINES[args.engine], args)
    except EngineError as error:
        if not isinstance(error.__cause__, SystemExit):  # That has said why, as for a bad flag.
            traceback.print_exception(error.__cause__)
        print(f"error: {error}. Its log is above.", file=sys.stderr)
        return 1
    print(report.table(results))
    if not args.prompts:
        print("The prompts were random tokens. For your own acceptance rates, pass --prompts.")
    if args.json:
        args.json.write_text(json.dumps(results))
    return 0


def measure(start: Start, args: argparse.Namespace) -> report.Results:
    cases = [Case(name, mix, batch) for name, mix in args.sampling for batch in args.batches]
    variants = sorted(set(args.variants), key=VARIANTS.index)
    results: report.Results = {str(c): {v: defaultdict(list) for v in variants} for c in cases}
    # The plugin comes first, so that an engine which it cannot serve wastes no time.
    groups = [variants[::-1]] if args.together else [[variant] for variant in variants[::-1]]
    plans = [_plan(args, cases, group) for group in groups]
    progress = _progress(len(variants) + sum(map(len, plans)))
    for group, plan in zip(groups, plans, strict=True):
        with closing(Lineup(start, args, group)) as lineup:
            for variant in group:
                print(next(progress), f"starting the {variant} engine", file=sys.stderr)
                lineup.start(variant)
            for case, variant, turn, counts in plan:
                figures = lineup.take(variant, turn)
                for name, values in figures.items() if counts else ():
                    results[str(case)][variant][name] += values
                rates = figures.get("tokens_per_s", ())
                outcome = f"{rates[0]:.1f} tokens/s" if rates else "profiled"
                print(
                    next(progress),
                    f"{variant}, {case}: {outcome if counts else 'warmed up'}",
                    file=sys.stderr,
                )
    return results


def _plan(args: argparse.Namespace, cases: list[Case], variants: list[str]) -> Plan:
    """In each round, all variants get the same prompts. Their order alternates, as clocks drift."""
    count = max(args.batches) * args.rounds
    prompts = args.prompts or made_up.prompts(count, _RANDOM_PROMPT_TOKENS)

    def turns(
        case: Case, number: int, tokens: int, profiles: bool = False
    ) -> Iterator[tuple[str, Turn]]:
        ends = {"ignore_eos": args.ignore_eos or not args.prompts}
        requests = [ends | settings for settings in case.requests()]
        turn = Turn(case.prompts(prompts, number), requests, tokens, args.steps, profiles)
        return ((variant, turn) for variant in (variants[::-1] if number % 2 else variants))

    plan: Plan = []
    for case in cases:
        plan += [(case, *own, False) for own in turns(case, 0, min(_WARM_UP_TOKENS, args.tokens))]
        plan += [
            (case, *own, True) for n in range(args.rounds) for own in turns(case, n, args.tokens)
        ]
    # The profiler comes last, as launches stay slower in a process once it has run there.
    for case in cases if args.steps else ():
        plan += [(case, *own, True) for own in turns(case, 0, _PROFILED_TOKENS, profiles=True)]
    return plan


def _progress(total: int) -> Iterator[str]:
    began = time.monotonic()
    return (f"[{done}/{total}, {time.monotonic() - began:.0f} s]" for done in range(1, total + 1))


def _at_least(least: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, got {text}")
        return int(text)

    return number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description, parser.formatter_class = __doc__, argparse.RawDescriptionHelpFormatter
    add = parser.add_argument
    add("engine", choices=ENGINES)
    model = parser.add_mutually_exclusive_group(required=True)
    model.add_argument("model", nargs="?", help="a name or a folder, as the engine takes it")
    model.add_argument("--made-up", choices=made_up.SHAPES, help="made-up weights, 3 EAGLE drafts")
    add("--prompts", type=read_prompts, metavar="FILE", help="a text a line, or a .jsonl file")
    add(
        "--sampling",
        nargs="+",
        type=parse_sampling,
        default=[*map(parse_sampling, ("chat", "greedy"))],
        help=f"{', '.join(NAMED_SETTINGS)}, or JSON (default: chat greedy)",
    )
    add("--batches", type=_at_least(1), nargs="+", default=[1, 32], help="default: 1 32")
    add("--tokens", type=_at_least(2), default=256, help="the most for a request (default: 256)")
    add("--ignore-eos", action="store_true", help="always generate that many")
    add("--rounds", type=_at_least(2), default=5, help="timed batches of each case (default: 5)")
    add(
        "--variants",
        nargs="+",
        choices=VARIANTS,
        default=["stock", "plugin"],
        help="best is stock with its own sampled drafts and block rule (default: stock plugin)",
    )
    add("--together", action="store_true", help="share the GPU, and take turns in each round")
    add("--steps", action="store_true", help="also time the steps, and the sampler within them")
    add("--json", type=Path, metavar="FILE", help="also write every measured value here")
