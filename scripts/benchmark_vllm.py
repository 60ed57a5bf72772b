#!/usr/bin/env python3
"""Time vLLM's own sampler beside the specdec_jit plugin, in one running engine.

    benchmark_vllm.py --model Qwen/Qwen3-8B --engine '{"speculative_config": {...}}'
    benchmark_vllm.py --made-up 8b

docs/performance.md has the method.
"""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

from bench import engines, made_up


class Vllm:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        os.environ.update(made_up.LOOPBACK, SPECDEC_JIT_PLUGIN="1")
        from vllm import LLM

        model = made_up.vllm_arguments(args.made_up, folder) if args.made_up else {}
        options = {"model": args.model, "max_num_seqs": max(args.batches)} | model
        for name, value in args.engine.items():
            options[name] = options.get(name, {}) | value if isinstance(value, dict) else value
        self._llm = LLM(**options, worker_extension_cls="bench.vllm_probe.Probe")
        if args.made_up:
            self._llm.collective_rpc("probe_plant_weights")
        has_lists = self._llm.collective_rpc("probe_has_lists")[-1]
        self.variants: tuple[str, ...] = ("plugin",) if has_lists else engines.VARIANTS

    def watch(self, variant: str, requests: int, profiles: bool) -> None:
        self._llm.collective_rpc("probe_start", args=(variant, requests, profiles))

    def generate(
        self, prompts: list[list[int]], requests: list[dict[str, Any]], tokens: int
    ) -> Any:
        from vllm import SamplingParams

        settings = [SamplingParams(**own, max_tokens=tokens, ignore_eos=True) for own in requests]
        texts = [{"prompt_token_ids": ids} for ids in prompts]
        return self._llm.generate(texts, settings, use_tqdm=False)

    def figures(self) -> dict[str, list[float]]:
        return self._llm.collective_rpc("probe_stop")[-1]


if __name__ == "__main__":
    arguments = engines.parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as configurations:
        engines.report(Vllm(arguments, Path(configurations)), arguments)
