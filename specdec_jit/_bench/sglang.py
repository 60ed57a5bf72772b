"""An SGLang engine for the benchmark, and the probe that runs inside its scheduler."""

import argparse
import json
import os
from functools import partial
from pathlib import Path
from typing import Any

from _specdec_jit_plugins import mode

from . import made_up
from .flags import with_flags
from .lineup import Figures
from .stopwatch import Stopwatch
from .workload import Settings

_CACHED_TOKENS_A_REQUEST = 256  # besides its output. SGLang would leave the others no memory.
_BEST = {"speculative_use_rejection_sampling": True, "speculative_use_block_verification": True}
_RENAMED = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens", "seed": "sampling_seed"}


def start(args: argparse.Namespace, folder: Path, variant: str) -> "Sglang":
    from sglang.srt.server_args import ServerArgs

    options = {"model_path": args.model}
    if args.made_up:
        options |= made_up.sglang_arguments(args.made_up, folder)
    if args.together:
        options["sleep_on_idle"] = True  # Otherwise the idle engines take the host from this one.
        options["max_running_requests"] = requests = max(args.batches)
        options["max_total_tokens"] = requests * (args.tokens + _CACHED_TOKENS_A_REQUEST)
    ServerArgs.add_cli_args(parser := argparse.ArgumentParser(prog="SGLang"))
    options = with_flags(
        options, parser, ["--model-path", options["model_path"]], args.engine_flags
    )
    if variant == "best":
        options |= _BEST
    engine = Sglang(options, folder, Probe if args.made_up or args.steps else None)
    if args.made_up:
        engine.ask("plant_weights")
    return engine


class Sglang:
    """`folder` is for files that the two processes share."""

    def __init__(self, options: dict[str, Any], folder: Path, probe: "type[Probe] | None") -> None:
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/meeting"
        from sglang.srt.entrypoints.engine import Engine

        self._answer, kind = folder / "answer.json", Engine
        if probe is not None:
            run = staticmethod(partial(_run_scheduler, probe, self._answer))
            kind = type("Probed", (Engine,), {"run_scheduler_process_func": run})
        self.engine = kind(**options)
        self.tokenizer = self.engine.tokenizer_manager.tokenizer

    def generate(self, prompts: list[list[int]], requests: list[Settings], tokens: int) -> Any:
        renamed = [{_RENAMED.get(name, name): x for name, x in own.items()} for own in requests]
        settings = [{"ignore_eos": True, "max_new_tokens": tokens} | own for own in renamed]
        tops = [own.pop("logprobs", 0) for own in settings]
        return self.engine.generate(
            input_ids=prompts,
            sampling_params=settings,
            return_logprob=list(map(bool, tops)),
            top_logprobs_num=tops,
        )

    def generate_and_count(
        self, prompts: list[list[int]], requests: list[Settings], tokens: int
    ) -> tuple[list[list[int]], float]:
        outputs = self.generate(prompts, requests, tokens)
        counts = [own["meta_info"] for own in outputs if own["meta_info"].get("spec_verify_ct")]
        emitted = sum(own["completion_tokens"] - 1 for own in counts)
        steps = sum(own["spec_verify_ct"] for own in counts)
        return [own["output_ids"] for own in outputs], emitted / steps if steps else 1.0

    def watch(self, requests: int, profiles: bool) -> None:
        self.ask("watch", requests=requests, profiles=profiles)

    def figures(self) -> Figures:
        return self.ask("figures")

    def close(self) -> None:
        self.engine.shutdown()

    def ask(self, method: str, **parameters: Any) -> Any:
        """Call a method of the probe."""
        self.engine.collective_rpc(method, **parameters)
        return json.loads(self._answer.read_text())


class Probe:
    """Each method gets the scheduler first."""

    def __init__(self) -> None:
        self.stopwatch, self.requests = Stopwatch(False), 0

    @property
    def plugin(self) -> Any:
        from .._plugins.sglang.hooks import register

        return register()

    def plant_weights(self, scheduler: Any) -> None:
        is_eagle = scheduler.spec_algorithm.is_eagle()
        draft = scheduler.draft_worker.draft_worker.draft_runner.model if is_eagle else None
        made_up.plant_weights(scheduler.tp_worker.model_runner.model, draft)
        if mode() != "off":
            made_up.follow_weights(self.plugin.heads)

    def watch(self, _: Any, requests: int, profiles: bool) -> None:
        self.stopwatch, self.requests = Stopwatch(profiles), requests

    def figures(self, _: Any) -> Figures:
        return self.stopwatch.stop()


def _run_scheduler(kind: type[Probe], answer: Path, *args: Any, **kwargs: Any) -> None:
    from sglang.srt.managers.scheduler import RpcReqOutput, run_scheduler_process
    from sglang.srt.plugins.hook_registry import HookType, plugin_hook

    probe, step = kind(), "sglang.srt.sampling.sampling_pipeline.VerifyStep."

    @plugin_hook(step + "adjust", HookType.BEFORE)
    def begin(own: Any, *_: Any, **__: Any) -> None:
        probe.stopwatch.begin(len(own.batch.reqs) == probe.requests)

    @plugin_hook(step + "commit", HookType.AFTER)
    def end(*_: Any, **__: Any) -> None:
        probe.stopwatch.end()

    @plugin_hook("sglang.srt.managers.scheduler.Scheduler.handle_rpc_request", HookType.REPLACE)
    def serve(scheduler: Any, call: Any) -> Any:
        answer.write_text(
            json.dumps(getattr(probe, call.method)(scheduler, **call.parameters or {}))
        )
        return RpcReqOutput(success=True, message="")

    run_scheduler_process(*args, **kwargs)
