"""The plugin takes over whole, or says why not and changes nothing."""

import re

import pytest
import vllm
from steps import Request, Step, load, make_worker, texts
from vllm.platforms import current_platform
from vllm.ray.ray_env import get_env_vars_to_copy
from vllm.v1.worker import worker_base
from vllm.v1.worker.gpu import buffer_utils
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.sample import logprob, sampler
from vllm.v1.worker.gpu.spec_decode import rejection_sampler

from specdec_jit import BuildError
from specdec_jit._jit import loader
from specdec_jit._plugins.vllm import hooks


def state_of(worker):
    runner = worker.model_runner
    parts = [runner.sampler, runner.rejection_sampler, *runner.sampler.logits_processors]
    return [(type(part), {name: id(value) for name, value in vars(part).items()}) for part in parts]


def reclass(instance, name):
    instance.__class__ = type(name, (type(instance),), {})


def no_pinned_memory(size, dtype):
    raise RuntimeError("UVA is not available")


CHANGES = {
    "lacks input_batch, draft_logits": lambda runner, patch: patch.setattr(
        rejection_sampler.RejectionSampler, "__call__", lambda self, logits, tree: None
    ),
    "apply_staged_writes": lambda runner, patch: patch.delattr(
        sampler.Sampler, "apply_staged_writes"
    ),
    "compute_topk_scores": lambda runner, patch: patch.delattr(logprob, "compute_topk_scores"),
    "needs tree": lambda runner, patch: patch.setattr(
        sampler.Sampler, "__call__", lambda self, logits, input_batch, tree: None
    ),
    "argument: 'ids'": lambda runner, patch: patch.setattr(
        logprob, "compute_topk_scores", lambda ids, **_: None
    ),
    "ZeroDivisionError": lambda runner, patch: patch.setattr(
        rejection_sampler, "get_max_chunk_logits", lambda vocab_size: 1 // 0
    ),
    "PenaltiesState.window": lambda runner, _: setattr(
        runner.sampler.penalties_state, "window", 64
    ),
    "first logits processors": lambda runner, _: runner.sampler.logits_processors.reverse(),
    "num_token_ids": lambda runner, _: delattr(
        runner.sampler.logprob_token_ids_state, "num_token_ids"
    ),
    "speculator": lambda runner, _: delattr(runner, "speculator"),
    "model runner OtherRunner": lambda runner, _: reclass(runner, "OtherRunner"),
    "its own DiffusionSampler": lambda runner, _: reclass(runner.sampler, "DiffusionSampler"),
    "pooling model": lambda runner, _: setattr(runner, "is_pooling_model", True),
    "NVIDIA GPU": lambda _, patch: patch.setattr(
        type(current_platform), "is_cuda", lambda _: False
    ),
    "pinned host memory": lambda _, patch: patch.setattr(
        buffer_utils, "UvaBuffer", no_pinned_memory
    ),
}
OPTIONS = {
    "use_fp64_gumbel": {"use_fp64_gumbel": True},
    "return_sampling_mask": {"return_sampling_mask": True},
    "synthetic acceptance": {"method": "synthetic"},
    "logprobs_mode sparse": {"logprobs_mode": "sparse"},
    "FLy": {"method": "fly"},
}


@pytest.mark.parametrize("reason", [*CHANGES, *OPTIONS])
def test_it_declines_with_the_reason(reason, messages, monkeypatch):
    worker = make_worker(64, **OPTIONS.get(reason, {}))
    if reason in CHANGES:
        CHANGES[reason](worker.model_runner, monkeypatch)
    before = state_of(worker)
    load(worker)
    assert state_of(worker) == before
    (message,) = messages
    assert f"NOT active in vLLM {vllm.__version__}" in message and reason in message
    assert re.search(r"\. (Upgrade specdec_jit|Unset SPECDEC|Start without)", message)


def test_another_way_of_starting_workers_is_reported(messages, monkeypatch):
    monkeypatch.delattr(worker_base.WorkerWrapperBase, "init_device")
    hooks.register.__wrapped__()
    assert "NOT active" in messages[0] and "init_device" in messages[0]


def test_ray_workers_get_the_switch(monkeypatch):
    monkeypatch.setenv("VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY", "MINE_")
    monkeypatch.setenv("MINE_TOO", "1")
    monkeypatch.setattr(worker_base.WorkerWrapperBase, "init_device", lambda _: None)
    hooks.register.__wrapped__()
    assert {"SPECDEC_JIT_PLUGIN", "MINE_TOO"} <= get_env_vars_to_copy()


def test_an_earlier_stage_of_a_pipeline_has_nothing_to_replace(messages):
    worker = make_worker(64)
    worker.model_runner.sampler = worker.model_runner.rejection_sampler = None
    load(worker)
    assert type(worker.model_runner) is GPUModelRunner and not messages


def test_no_kernel_is_loaded_after_the_warm_up(monkeypatch, unload):
    unload()
    worker = make_worker(64, sampled=True)
    load(worker)
    Step(worker, [Request({})]).run()
    worker.model_runner.sampler.specdec_jit.end_warm_up()
    monkeypatch.delattr(loader.Loader, "load_if_cached")
    for settings in ({}, {"top_k": 2}, {"presence_penalty": 1}, {"top_k": 2, "min_tokens": 1}):
        assert texts(Step(worker, [Request(settings)]).run())[0]


def test_without_kernels_or_a_compiler_start_up_fails_with_the_remedy(
    monkeypatch, tmp_path, unload
):
    unload()
    monkeypatch.setenv("SPECDEC_JIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    worker = make_worker(64)
    before = state_of(worker)
    with pytest.raises(BuildError, match=r"vllm for .* is not in .*(install|[Pp]rebuil)"):
        load(worker)
    assert state_of(worker) == before


@pytest.mark.parametrize("reason", ["apply_staged_writes", "pooling model", "use_fp64_gumbel"])
def test_where_it_is_required_start_up_fails_with_the_reason(reason, monkeypatch):
    monkeypatch.setenv("SPECDEC_JIT_PLUGIN", "require")
    worker = make_worker(64, **OPTIONS.get(reason, {}))
    if reason in CHANGES:
        CHANGES[reason](worker.model_runner, monkeypatch)
    with pytest.raises(RuntimeError, match=f"is require, but .* cannot serve vLLM .*{reason}"):
        load(worker)
