"""Each step of a request is counted once, under the route that it has taken."""

import pytest
import torch
from platform_setup import DEVICE
from steps import Request, Step, load, make_worker
from test_drafts import drafting_worker

from helpers import NAN
from specdec_jit._plugins.vllm import part

ROUTES = [
    ("plugin", {"top_k": 3, "presence_penalty": 1.0, "logit_bias": {3: 1.0}, "logprobs": 2}),
    ("plugin", {"allowed_token_ids": [1, 2], "thinking_token_budget": 5}),
    ("mixed", {"allowed_token_ids": [1, 2], "logprobs": 2}),
    ("mixed", {"logprob_token_ids": [1, 2]}),
    ("engine", {"watermarking": True}),
]


def serving(worker):
    Step(load(worker), [Request({"watermarking": False})]).run()  # a warm-up, which does not count
    worker.compile_or_warm_up_model()
    return worker.model_runner.sampler.specdec_jit.counters


@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize(("route", "settings"), ROUTES)
@pytest.mark.parametrize("splits", [False, True])
def test_requests_are_counted_by_route(route, settings, drafts, splits, monkeypatch):
    monkeypatch.setattr(f"{part.__package__}.sampler.is_worth_splitting", lambda *_: splits)
    counters = serving(worker := make_worker(64, watermark_key=7))
    plain = {"watermarking": False}
    Step(worker, [Request(plain | settings, drafts), *[Request(plain, drafts)] * 2]).run()
    expected = {"plugin": 2, "mixed": 0, "engine": 0}
    expected[route] += 1
    if route == "engine" and not splits:
        expected = {"plugin": 0, "mixed": 0, "engine": 3}
    assert counters.totals().routes == expected


def test_flagged_steps_and_the_tuned_scales_are_among_the_totals():
    serving(worker := drafting_worker())
    plugin = worker.model_runner.sampler.specdec_jit
    plugin.teacher.tuner._tunings[1, 0] = 0.5
    step = Step(worker, [Request({"temperature": 0.0})] * 2)
    step.logits[0] = NAN
    step.run().num_sampled.tolist()  # waits for the GPU
    assert plugin.counters.totals()[1:] == (1, [], [1, 0.5, 1])


def test_a_flag_of_the_warm_up_does_not_count_when_the_gpu_lags(monkeypatch):
    worker = load(make_worker(64))
    faults, backend = (
        worker.model_runner.sampler.specdec_jit.faults,
        torch.get_device_module(DEVICE),
    )
    late_flags, wait = [torch.ones_like(faults.tensor)], backend.synchronize

    def catch_up(*device):
        while late_flags:
            faults.tensor += late_flags.pop()
        wait(*device)

    monkeypatch.setattr(backend, "synchronize", catch_up)
    worker.compile_or_warm_up_model()
    backend.synchronize()
    assert faults.count() == 0
