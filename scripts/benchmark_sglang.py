#!/usr/bin/env python3
"""Time stock SGLang beside SGLang with the specdec_jit plugin. All engines run on one GPU.

    benchmark_sglang.py --model Qwen/Qwen3-8B --engine '{"speculative_algorithm": "EAGLE3", ...}'
    benchmark_sglang.py --made-up 8b

docs/performance.md has the method.
"""

import argparse
from pathlib import Path

from bench import engines, made_up
from bench.sglang_probe import Sglang

_CACHED_TOKENS_A_REQUEST = 256  # SGLang would otherwise leave no memory for the other engines.
_BEST = {"speculative_use_rejection_sampling": True, "speculative_use_block_verification": True}


def start(args: argparse.Namespace, folder: Path, variant: str) -> Sglang:
    requests = max(args.batches)
    options = {"model_path": args.model, "max_running_requests": requests}
    options["max_total_tokens"] = requests * (args.tokens + _CACHED_TOKENS_A_REQUEST)
    if args.made_up:
        options |= made_up.sglang_arguments(args.made_up, folder)
    if variant == "best":
        options |= _BEST
    return Sglang(options | args.engine, folder, bool(args.made_up))


if __name__ == "__main__":
    parser = engines.parser(__doc__)
    parser.set_defaults(only="^(?!min-p)")  # SGLang refuses min-p with EAGLE
    engines.report(start, parser.parse_args())
