"""A vLLM engine for the benchmark, and the probe that runs inside its workers."""

import argparse
from pathlib import Path
from typing import Any

import torch

from . import made_up
from .flags import with_flags
from .lineup import Figures
from .stopwatch import Stopwatch
from .workload import Settings

PROBE = f"{__name__}.Probe"
_BEST = {"draft_sample_method": "probabilistic", "rejection_sample_method": "block"}


class Vllm:
    def __init__(self, args: argparse.Namespace, folder: Path, variant: str) -> None:
        from vllm import LLM, EngineArgs
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        options = {"model": args.model}
        if args.made_up:
            options |= made_up.vllm_arguments(args.made_up, folder)
        if args.made_up or args.steps:
            options["worker_extension_cls"] = PROBE
        if args.together:
            options["max_num_seqs"] = max(args.batches)
            options["gpu_memory_utilization"] = 0.9 / len(args.variants)
        parser = EngineArgs.add_cli_args(FlexibleArgumentParser(prog="vLLM"))
        options = with_flags(options, parser, [], args.engine_flags)
        if variant == "best":
            options["speculative_config"] = options.get("speculative_config", {}) | _BEST
        # The counts of accepted drafts are among its statistics.
        self._llm = LLM(**options | {"disable_log_stats": False})
        self.tokenizer = None if options.get("skip_tokenizer_init") else self._llm.get_tokenizer()
        if args.made_up:
            self._llm.collective_rpc("probe_plant_weights")

    def generate_and_count(
        self, prompts: list[list[int]], requests: list[Settings], tokens: int
    ) -> tuple[list[list[int]], float]:
        from vllm import SamplingParams

        settings = [SamplingParams(**{"max_tokens": tokens} | own) for own in requests]
        texts = [{"prompt_token_ids": ids} for ids in prompts]
        before = self._drafts()
        outputs = self._llm.generate(texts, settings, use_tqdm=False)
        steps, accepted = (now - then for now, then in zip(self._drafts(), before, strict=True))
        answers = [list(one.token_ids) for own in outputs for one in own.outputs]
        return answers, 1 + accepted / max(steps, 1)

    def watch(self, requests: int, profiles: bool) -> None:
        self._llm.collective_rpc("probe_start", args=(requests, profiles))

    def figures(self) -> Figures:
        return self._llm.collective_rpc("probe_stop")[-1]

    def close(self) -> None:
        self._llm.llm_engine.engine_core.shutdown()

    def _drafts(self) -> list[int]:
        """How often a request's drafts have been verified, and how many have stood."""
        metrics = self._llm.get_metrics()
        names = "vllm:spec_decode_num_drafts", "vllm:spec_decode_num_accepted_tokens"
        return [sum(own.value for own in metrics if own.name == name) for name in names]


class Probe:
    """A worker extension. It watches the steps in which a given number of requests all decode."""

    model_runner: Any

    def probe_plant_weights(self) -> None:
        runner = self.model_runner
        made_up.plant_weights(runner.get_model(), runner.get_draft_model())
        if plugin := getattr(runner.sampler, "specdec_jit", None):
            made_up.follow_weights(plugin.heads)

    def probe_start(self, requests: int, profiles: bool) -> None:
        stopwatch, runner = Stopwatch(profiles), self.model_runner

        class Timed:
            def __call__(self, logits: torch.Tensor, batch: Any, *more: Any) -> Any:
                stopwatch.begin(not batch.has_prefill and len(batch.is_prefilling_np) == requests)
                output = super().__call__(logits, batch, *more)  # type: ignore[misc]
                stopwatch.end()
                return output

        self._stopwatch = stopwatch
        self._timed = [
            (own, type(own)) for own in (runner.sampler, runner.rejection_sampler) if own
        ]
        for sampler, kind in self._timed:
            sampler.__class__ = type(kind.__name__, (Timed, kind), {})

    def probe_stop(self) -> Figures:
        for sampler, kind in self._timed:
            sampler.__class__ = kind
        return self._stopwatch.stop()
