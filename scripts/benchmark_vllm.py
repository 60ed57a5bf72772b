#!/usr/bin/env python3
"""Time stock vLLM beside vLLM with the specdec_jit plugin. All engines run on one GPU.

    benchmark_vllm.py --model Qwen/Qwen3-8B --engine '{"speculative_config": {...}}'
    benchmark_vllm.py --made-up 8b

docs/performance.md has the method.
"""

import argparse
import os
from pathlib import Path
from typing import Any

from bench import engines, made_up

_BEST = {"draft_sample_method": "probabilistic", "rejection_sample_method": "block"}


class Vllm:
    def __init__(self, args: argparse.Namespace, folder: Path, variant: str) -> None:
        os.environ.update(made_up.LOOPBACK, SPECDEC_JIT_PLUGIN="1")
        from vllm import LLM

        model = made_up.vllm_arguments(args.made_up, folder) if args.made_up else {}
        options = {"model": args.model, "max_num_seqs": max(args.batches)} | model
        options |= {"gpu_memory_utilization": 0.9 / len(args.variants), "disable_log_stats": False}
        for name, value in args.engine.items():
            options[name] = options.get(name, {}) | value if isinstance(value, dict) else value
        if variant == "best":
            options["speculative_config"] = options["speculative_config"] | _BEST
        self._llm = LLM(**options, worker_extension_cls="bench.vllm_probe.Probe")
        if args.made_up:
            self._llm.collective_rpc("probe_plant_weights")

    def watch(self, variant: str, requests: int, profiles: bool) -> None:
        self._llm.collective_rpc("probe_start", args=(variant, requests, profiles))

    def generate_and_count(
        self, prompts: list[list[int]], requests: list[dict[str, Any]], tokens: int
    ) -> tuple[list[list[int]], float]:
        from vllm import SamplingParams

        settings = [SamplingParams(**own, max_tokens=tokens, ignore_eos=True) for own in requests]
        texts = [{"prompt_token_ids": ids} for ids in prompts]
        before = self._drafts()
        outputs = self._llm.generate(texts, settings, use_tqdm=False)
        steps, accepted = (now - then for now, then in zip(self._drafts(), before, strict=True))
        return [list(own.outputs[0].token_ids) for own in outputs], 1 + accepted / max(steps, 1)

    def figures(self) -> dict[str, list[float]]:
        return self._llm.collective_rpc("probe_stop")[-1]

    def close(self) -> None:
        self._llm.llm_engine.engine_core.shutdown()

    def _drafts(self) -> list[int]:
        """How often a request's drafts have been verified, and how many have stood."""
        metrics = self._llm.get_metrics()
        names = "vllm:spec_decode_num_drafts", "vllm:spec_decode_num_accepted_tokens"
        return [sum(own.value for own in metrics if own.name == name) for name in names]


if __name__ == "__main__":
    engines.report(Vllm, engines.parser(__doc__).parse_args())
