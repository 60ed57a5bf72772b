"""The real vLLM is altered as a later release might be. No alteration may give a wrong token."""

import dataclasses
import functools

import pytest
import torch
import vllm
from platform_setup import DEVICE
from steps import SCALES_DRAFTS, Request, Step, is_active, load, make_worker, texts
from test_drafts import drafting_worker
from test_startup import state_of
from test_steps import EDITS, GREEDY, assert_equal_to_stock, launches  # noqa: F401
from vllm import sampling_params
from vllm.v1.worker.gpu import input_batch
from vllm.v1.worker.gpu.sample import penalties, states
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode import rejection_sampler
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

from helpers import P, Q, follows
from specdec_jit._plugins.vllm import trial
from specdec_jit._plugins.vllm.port import VLLM, names

SIZE = 256


@pytest.fixture
def alter(monkeypatch):
    """Replaces a function with one that gets the original first."""

    def replace(owner, name, change):
        original = getattr(owner, name)
        altered = functools.wraps(original)(lambda *a, **k: change(original, *a, **k))
        monkeypatch.setattr(owner, name, altered)

    return replace


@pytest.fixture
def no_trial(monkeypatch):
    """For the tests of the other checks, since a trial takes long without a GPU."""
    monkeypatch.setattr(trial, "compare", lambda *_: None)


def serving(worker):
    assert is_active(load(worker))
    worker.compile_or_warm_up_model()
    return worker


def add_attributes(alter, owner, make):
    def init(original, self, *args, **keywords):
        original(self, *args, **keywords)
        vars(self).update(make(self, *args))

    alter(owner, "__init__", init)


def test_only_a_tested_release_may_return_masks(monkeypatch, messages):
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    worker = make_worker(SIZE, logprobs_mode="processed_logprobs", return_sampling_mask=True)
    assert not is_active(load(worker)) and "return_sampling_mask in this release" in messages[0]


def test_a_tested_release_needs_no_trial(monkeypatch):
    assert VLLM.tested[vllm.__version__] == VLLM.fingerprint()
    monkeypatch.delattr(trial, "compare")
    assert_equal_to_stock(Step(serving(make_worker(SIZE)), [Request(GREEDY)]))
    assert VLLM.is_tested()  # still, now that vLLM's kernels have run


@pytest.mark.parametrize(
    "options",
    [{"sampled": True, "method": "block"}, pytest.param({"size": 151936}, marks=pytest.mark.gpu)],
    ids=str,
)
def test_harmless_additions_leave_it_active(options, alter, monkeypatch, messages, launches):  # noqa: F811
    def scratch(self, config, slots, *_):
        return {"config": config, "width": slots // 2, "hits": torch.zeros(slots), "peer": self}

    call = RejectionSampler.__call__

    def with_a_hint(self, logits, input_batch, draft_logits=None, is_last_chunk=False):
        return call(self, logits, input_batch, draft_logits)

    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    monkeypatch.setattr(RejectionSampler, "__call__", with_a_hint)
    add_attributes(alter, Sampler, scratch)
    add_attributes(alter, states.SamplingStates, lambda self, *_: {"heat": self.temperature})
    worker = make_worker(**{"size": SIZE, "slots": 48} | options)
    free = list(worker.model_runner.req_states.free_indices)
    serving(worker)
    assert "copy" in launches and worker.model_runner.req_states.free_indices == free
    launches.clear()
    step = Step(worker, [Request(GREEDY), Request(GREEDY | EDITS[0])])
    assert_equal_to_stock(step)
    step.run(is_last_chunk=False)
    assert launches.count("verify") == 2 and len(messages) == 1 and "is active" in messages[0]
    step.run(is_last_chunk=True), step.run(is_last_chunk=True)
    assert launches.count("verify") == 2 and len(messages) == 2 and "is_last_chunk" in messages[1]


@pytest.mark.parametrize(
    "options",
    [{"watermark_key": 7}, {"adaptive": True, "logprobs_mode": "raw_logits", "slots": 5}],
    ids=str,
)
def test_a_servers_options_do_not_fail_the_trial(options, monkeypatch, messages):
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    monkeypatch.setattr(trial.Trial, "_laws", lambda *_: None)
    assert is_active(load(make_worker(**{"size": SIZE, "slots": 48} | options))), messages


def with_argument(position, change):
    def altered(original, *args, **keywords):
        args = [*args[:position], change(args[position]), *args[position + 1 :]]
        return original(*args, **keywords)

    return altered


def highest_of_ties(original, self, logits, *args, **keywords):
    return original(self, logits.float() + torch.arange(SIZE).to(DEVICE) * 1e-5, *args, **keywords)


def top_p_first(original, logits, k, p, **hints):
    return original(original(logits, None, p, **hints), k, None, **hints)


def accepting_all(original, *args, **keywords):
    """It is right for greedy requests."""
    sampled, counts = original(*args, **keywords)
    drafts, cu_rows, slots, temperatures = args[2], args[3], args[5], args[8]
    is_sampled = temperatures[slots] > 0
    sampled[:, 0] = drafts[cu_rows[:-1] + 1].where(is_sampled, sampled[:, 0])
    return sampled, counts


CHANGED_RULES = {
    "repetition_penalty": (penalties, "apply_penalties", with_argument(4, lambda x: x**1.01)),
    "frequency_penalty": (penalties, "apply_penalties", with_argument(5, lambda x: x * 0.9)),
    "greedy tokens": (Sampler, "apply_sampling_params", highest_of_ties),
    "temperature": (
        states,
        "apply_temperature",
        with_argument(2, lambda x: x.where(x != 1.3, 1.32)),
    ),
    "top_k": (states, "apply_top_k_top_p", top_p_first),
    "min_p": (states, "apply_min_p", with_argument(2, lambda x: x / 2)),
    "another distribution": (rejection_sampler, "rejection_sample", accepting_all),
}


@pytest.mark.parametrize("reason", CHANGED_RULES)
def test_a_changed_rule_is_found_under_the_same_names_and_version(reason, alter, messages):
    alter(*CHANGED_RULES[reason])
    worker = make_worker(SIZE, slots=48)
    before = state_of(worker)[1:]
    assert not is_active(load(worker)) and not worker.model_runner.req_states.num_reqs
    assert [(kind, {*state}) for kind, state in state_of(worker)[1:]] == [
        (kind, {*state}) for kind, state in before
    ]
    (message,) = messages
    assert f"NOT active in vLLM {vllm.__version__}" in message and reason in message
    assert "Upgrade specdec_jit, or install one of the tested releases: 0.34.0," in message


@pytest.fixture
def forcing(alter, monkeypatch):
    """Gives requests the field `forced`, a token that vLLM's sampler then has to emit."""

    class SamplingParams(sampling_params.SamplingParams):
        forced: int | None = None

    def add_request(original, self, req_idx, sampling_params):
        original(self, req_idx, sampling_params)
        self.forced[req_idx] = sampling_params.forced or -1

    def apply(original, self, logits, slots, *args, **keywords):
        logits, forced = original(self, logits, slots, *args, **keywords), self.forced[slots, None]
        is_other = torch.arange(logits.shape[1], device=DEVICE) != forced
        return logits.masked_fill((forced >= 0) & is_other, -torch.inf)

    monkeypatch.setattr(sampling_params, "SamplingParams", SamplingParams)
    add_attributes(
        alter, Sampler, lambda _, __, n, *___: {"forced": torch.full((n,), -1).to(DEVICE)}
    )
    alter(Sampler, "add_request", add_request)
    alter(Sampler, "apply_sampling_params", apply)


@pytest.mark.parametrize("drafts", [0, 3])
def test_a_request_with_a_new_field_goes_to_stock(drafts, forcing, no_trial, messages, launches):  # noqa: F811
    worker = serving(make_worker(SIZE))
    for _ in range(2):
        step = Step(worker, [Request(GREEDY, drafts), Request({"forced": 77}, drafts)])
        assert texts(step.run())[1] == [77] and "verify" not in launches
    assert len(messages) == 2 and "`forced` of" in messages[1]
    Step(worker, [Request(GREEDY, drafts)] * 12).run()
    assert "verify" in launches


def test_stock_verifies_the_plugins_drafts_exactly(forcing, no_trial):
    from test_drafts import SIZE, draw

    count, padding = 150, [0.0] * (SIZE - len(P))
    p, q = (torch.tensor(law + padding, device=DEVICE).log() for law in (P, Q))
    requests = [Request({"forced": 1}), *(Request({"seed": n}) for n in range(1, count))]
    step = Step(serving(drafting_worker(slots=count)), requests, logits=p.expand(count, 4, -1))
    step.use_drafts(draw(step, q.expand(count, 3, -1), is_parallel=False))
    first, *others = texts(step.run())
    tokens = torch.tensor([token for text in others for token in text])
    assert {*first} == {1} and follows(tokens, P) and not follows(tokens, Q)


def test_a_step_with_a_new_field_that_the_sampler_reads_goes_to_stock(alter, monkeypatch):
    def banning(original, self, logits, input_batch, *args, **keywords):
        if input_batch.banned is not None:
            logits = logits.index_fill(1, input_batch.banned, -torch.inf)
        return original(self, logits, input_batch, *args, **keywords)

    fields = [("banned", object, None), ("for_attention", object, None)]
    earlier = input_batch.InputBatch
    later = dataclasses.make_dataclass("InputBatch", fields, bases=(earlier,))
    monkeypatch.setattr(input_batch, "InputBatch", later)
    monkeypatch.setattr(trial.Trial, "_laws", lambda *_: None)
    alter(RejectionSampler, "__call__", banning)
    step = Step(serving(make_worker(SIZE, slots=48)), [Request({"seed": 1})])
    step.batch = later(**{x.name: getattr(step.batch, x.name) for x in dataclasses.fields(earlier)})
    ours, step.batch.for_attention = texts(step.run()), 5
    assert texts(step.run()) == ours
    step.batch.banned = torch.arange(12, device=DEVICE)
    assert texts(assert_equal_to_stock(step))[0][0] >= 12


@pytest.mark.skipif(not SCALES_DRAFTS, reason="this vLLM has no draft_temperature_scale")
@pytest.mark.parametrize("scale", [None, 1.0, 0.5])
def test_knowing_only_0_35_it_declines_only_a_scaled_draft_temperature(
    scale, monkeypatch, messages
):
    older = [name for name in names.KNOWN[names.STATES].split() if "draft" not in name]
    monkeypatch.setitem(names.KNOWN, names.STATES, " ".join(older))
    if scale != 1.0:
        monkeypatch.delitem(VLLM.tested, vllm.__version__)
    worker = load(make_worker(SIZE, slots=48, sampled=True, scale=scale))
    assert is_active(worker) == (scale != 0.5)
    assert is_active(worker) or "SamplingStates.draft_temperature_scale" in messages[0]


@pytest.mark.parametrize("is_given", [False, True])
def test_a_cache_with_another_parameter(is_given, monkeypatch, messages):
    allocate = DraftModelSpeculator._init_draft_logits
    monkeypatch.setattr(
        DraftModelSpeculator,
        "_init_draft_logits",
        lambda self, model, rows=0: allocate(self, model),
    )
    worker = drafting_worker()
    speculator, more = worker.model_runner.speculator, {"rows": 1} if is_given else {}
    worker.load_model = lambda: speculator._init_draft_logits(None, **more)
    assert is_active(load(worker)) != is_given and "_init_draft_logits" not in vars(speculator)
    assert hasattr(speculator.draft_logits, "values") == is_given == bool(messages)


def test_drafts_with_another_parameter_stay_vllms(monkeypatch):
    def sample_draft(
        self, hidden_states, sample_src_positions, idx_mapping, draft_step, spec_step_idx, top=0
    ):
        raise NotImplementedError

    monkeypatch.setattr(DraftModelSpeculator, "sample_draft", sample_draft)
    speculator = serving(drafting_worker()).model_runner.speculator
    assert hasattr(speculator.draft_logits, "values") and "sample_draft" not in vars(speculator)
