"""An SGLang engine whose scheduler can switch between its own sampler and the plugin."""

import json
import os
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from . import made_up
from .stopwatch import Stopwatch


class Sglang:
    """`folder` is for files that the two processes share. `plants` overwrites dummy weights."""

    def __init__(self, options: dict[str, Any], folder: Path, plants: bool) -> None:
        os.environ.update(made_up.LOOPBACK, SPECDEC_JIT_PLUGIN="1")
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/meeting"
        from sglang.srt.entrypoints.engine import Engine

        self._answer = folder / "answer.json"

        class Probed(Engine):
            run_scheduler_process_func = staticmethod(partial(_run_scheduler, self._answer))

        self.engine = Probed(**options)
        if plants:
            self.engine.collective_rpc("plant_weights")

    def watch(self, variant: str, requests: int, profiles: bool) -> None:
        self.engine.collective_rpc("watch", variant=variant, requests=requests, profiles=profiles)

    def generate(
        self, prompts: list[list[int]], requests: list[dict[str, Any]], tokens: int
    ) -> Any:
        settings = [{"ignore_eos": True, "max_new_tokens": tokens} | own for own in requests]
        tops = [own.pop("logprobs", 0) for own in settings]
        return self.engine.generate(
            input_ids=prompts,
            sampling_params=settings,
            return_logprob=list(map(bool, tops)),
            top_logprobs_num=tops,
        )

    def generate_and_count(
        self, prompts: list[list[int]], requests: list[dict[str, Any]], tokens: int
    ) -> tuple[list[list[int]], float]:
        outputs = self.generate(prompts, requests, tokens)
        counts = [own["meta_info"] for own in outputs]
        emitted = sum(own["completion_tokens"] - 1 for own in counts)
        steps = sum(own["spec_verify_ct"] for own in counts)
        return [own["output_ids"] for own in outputs], emitted / steps

    def figures(self) -> dict[str, list[float]]:
        return self.ask("figures")

    def close(self) -> None:
        self.engine.shutdown()

    def ask(self, method: str) -> Any:
        self.engine.collective_rpc(method)
        return json.loads(self._answer.read_text())


class _Probe:
    """It lives in the scheduler's process, which hands it the remote calls."""

    def __init__(self) -> None:
        self.stopwatch, self.requests = Stopwatch(False), 0

    def plant_weights(self, scheduler: Any) -> None:
        is_eagle = scheduler.spec_algorithm.is_eagle()
        draft = scheduler.draft_worker.draft_worker.draft_runner.model if is_eagle else None
        made_up.plant_weights(scheduler.tp_worker.model_runner.model, draft)
        made_up.follow_weights(self._plugin.heads)

    def reseed(self, _: Any) -> None:
        torch.manual_seed(0)
        if self._plugin.drafter is not None:
            self._plugin.drafter.random = np.random.default_rng(0)

    def watch(self, _: Any, variant: str, requests: int, profiles: bool) -> None:
        self._plugin.is_active = variant == "plugin"
        self.stopwatch, self.requests = Stopwatch(profiles), requests

    def figures(self, _: Any) -> dict[str, list[float]]:
        return self.stopwatch.stop()

    def heads(self, _: Any) -> str:
        return self._plugin.heads.work()

    def scales(self, _: Any) -> list[float] | None:
        drafter = self._plugin.drafter
        return drafter and drafter.teacher.tuner.scales.tolist()

    def faults(self, _: Any) -> list[int]:
        return self._plugin.faults.tensor.tolist()

    @cached_property
    def _plugin(self) -> Any:
        from specdec_jit._plugins.sglang.hooks import register

        plugin = register()
        if plugin is None or not plugin.is_active:
            raise RuntimeError("The plugin is not active. SGLang's log above says why.")
        return plugin


def _run_scheduler(answer: Path, *args: Any, **kwargs: Any) -> None:
    from sglang.srt.managers.scheduler import RpcReqOutput, run_scheduler_process
    from sglang.srt.plugins.hook_registry import HookType, plugin_hook

    probe, step = _Probe(), "sglang.srt.sampling.sampling_pipeline.VerifyStep."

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
