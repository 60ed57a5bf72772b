#!/usr/bin/env python3
"""Time SGLang's own verification beside the specdec_jit plugin, in one running engine on one GPU.

    benchmark_sglang.py --model Qwen/Qwen3-8B --engine '{"speculative_algorithm": "EAGLE3", ...}'
    benchmark_sglang.py --made-up 8b

docs/performance.md has the method.
"""

import tempfile
from pathlib import Path

from bench import engines, made_up
from bench.sglang_probe import Sglang

if __name__ == "__main__":
    parser = engines.parser(__doc__)
    parser.set_defaults(only="^(?!min-p)")  # SGLang refuses min-p with EAGLE
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        options = {"model_path": args.model, "max_running_requests": max(args.batches)}
        if args.made_up:
            options |= made_up.sglang_arguments(args.made_up, Path(folder))
        engines.report(Sglang(options | args.engine, Path(folder), bool(args.made_up)), args)
