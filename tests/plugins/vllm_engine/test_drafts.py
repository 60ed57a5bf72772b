"""The plugin draws and tunes the drafts where it can, and else leaves them to vLLM."""

import contextlib
import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from platform_setup import DEVICE
from steps import DRAFTS, SCALES_DRAFTS, Request, Step, load, make_worker, texts
from vllm.v1.worker.gpu.spec_decode import speculator as vllms_speculator
from vllm.v1.worker.gpu.spec_decode.dspark.speculator import DSparkSpeculator
from vllm.v1.worker.gpu.spec_decode.eagle.speculator import EagleSpeculator

import oracle
from helpers import P, Q, follows
from ops.test_propose import dense
from specdec_jit import SparseProbs
from specdec_jit._plugins.core.settings import KEEP
from specdec_jit._plugins.vllm import hooks
from specdec_jit._plugins.vllm.slots import NEEDS_Q

SIZE = 12


def loaded(**options):
    return load(drafting_worker(**options))


def drafting_worker(kind=EagleSpeculator, is_sharded=False, slots=12, is_asked=True, **options):
    """The drafter's hidden states are its logits. `is_asked` is for probabilistic drafts."""
    worker = make_worker(SIZE, slots, **options)
    runner = worker.model_runner
    runner.parallel_config = SimpleNamespace(enable_batch_sharded_sampling=is_sharded)
    runner.pcp_manager, runner.speculator = None, object.__new__(kind)
    vars(runner.speculator).update(
        vllm_config=SimpleNamespace(
            parallel_config=SimpleNamespace(enable_batch_sharded_sampling=False),
            model_config=SimpleNamespace(head_dtype=torch.bfloat16),
        ),
        **{"max_num_reqs": slots, "num_speculative_steps": DRAFTS, "vocab_size": SIZE},
        **{"device": DEVICE, "draft_logits": None, "acceptance_estimator": None},
        speculative_config=runner.vllm_config.speculative_config,
        draft_tokens=torch.zeros(slots + 1, DRAFTS, dtype=torch.int64, device=DEVICE),
        model=SimpleNamespace(compute_logits=lambda states: states),
    )
    worker.load_model = lambda: is_asked and runner.speculator._init_draft_logits(None)
    return worker


def draw(step, logits, is_parallel):
    """`logits` has a row for each request and draft. vLLM pads its batch with a slot of -1."""
    speculator = step.runner.speculator
    slots, positions = (torch.tensor([*x, -1], device=DEVICE) for x in (step.slots, step.positions))
    logits, steps = torch.cat([logits, logits[:1]]), torch.arange(DRAFTS, device=DEVICE)

    def sample(rows, positions, slots, nodes):
        return speculator.sample_draft(rows, positions, slots, None, None, nodes, None)

    speculator.draft_logits.assign(step.batch.idx_mapping, step.slots)
    if is_parallel:
        rows = logits.flatten(0, 1), (positions[:, None] + steps).flatten()
        tokens = sample(*rows, slots.repeat_interleave(DRAFTS), steps.repeat(len(slots)).int())
    else:
        tokens = speculator.draft_tokens[: len(slots)]
        for j in steps:
            tokens[:, j] = sample(logits[:, j], positions + j, slots, j)
    assert tokens.dtype == torch.int64 and not tokens.view(-1, DRAFTS)[-1].any()
    return tokens.view(-1, DRAFTS)[:-1].clone()


def test_no_dense_cache_is_ever_allocated(monkeypatch):
    monkeypatch.setenv(KEEP, "5")
    monkeypatch.delattr(vllms_speculator, "DraftLogitsCache")
    assert loaded().model_runner.speculator.draft_logits.q.ids.shape == (12, DRAFTS, 5)


@pytest.mark.parametrize(
    "changes",
    [
        {"kind": DSparkSpeculator},
        {"is_sharded": True},
        {"watermark_key": 7},
        {"enable_trace_replay": True},
        {"use_fp64_gumbel": True},
        {},
    ],
    ids=lambda changes: next(iter(changes), "keep=0"),
)
def test_what_it_cannot_serve_keeps_the_dense_cache(changes, monkeypatch):
    monkeypatch.setenv(KEEP, "" if changes else "0")
    speculator = loaded(**changes).model_runner.speculator
    assert speculator.draft_logits.values.shape == (12, DRAFTS, SIZE)
    assert "sample_draft" not in vars(speculator)


@pytest.mark.parametrize("changes", [{}, {"watermark_key": 7}], ids=["lists", "dense"])
def test_all_that_lasts_is_allocated_in_the_pool_that_sleep_frees(changes):
    worker, in_pool, sizes = drafting_worker(**changes), [], {False: [0], True: [0]}

    class Noting(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if torch.is_tensor(result) and not result._is_view():
                sizes[in_pool == ["runtime"]].append(result.nbytes)
            return result

    @contextlib.contextmanager
    def pool(tag):
        in_pool.append(tag)
        yield
        in_pool.pop()

    worker._maybe_get_memory_pool_context = pool
    with Noting():
        load(worker)
    assert max(sizes[False]) == 0 and max(sizes[True]) > 12 * 4096


@pytest.mark.parametrize("text", ["-1", "257", "many"])
def test_a_bad_keep_ends_start_up(text, monkeypatch):
    monkeypatch.setenv(KEEP, text)
    with pytest.raises(ValueError, match=f"{KEEP} must be a number from 0 to 256"):
        loaded()


@pytest.mark.parametrize("scale", [None, 0.5, 0.0] if SCALES_DRAFTS else [None])
@pytest.mark.parametrize("is_parallel", [False, True])
def test_each_request_is_drafted_under_its_own_settings(is_parallel, scale):
    settings = [
        {"temperature": 0.0},
        {"top_k": 3},
        {"temperature": 2.0, "top_p": 0.7, "min_p": 0.1},
    ]
    step = Step(loaded(scale=scale), [Request(own) for own in settings])
    logits = torch.randn(3, DRAFTS, SIZE + 4, device=DEVICE)  # padded past the target's
    tokens = draw(step, logits, is_parallel)
    lists = step.runner.speculator.draft_logits.q
    q = dense(SparseProbs(lists.ids, lists.values), SIZE)[step.slots]
    for own, rows, got in zip(settings, logits[..., :SIZE], q, strict=True):
        own["temperature"] = own.get("temperature", 1.0) * (1 if scale is None else scale)
        torch.testing.assert_close(
            got, oracle.law(rows, **own, convention="vllm"), rtol=1e-4, atol=0
        )
    assert (q.gather(2, tokens[..., None]) > 0).all()


@pytest.mark.parametrize(
    "option", [{"draft_temperature_scale": 0}, {"use_local_argmax_reduction": 1}]
)
def test_a_user_may_insist_on_the_argmax(option):
    worker = drafting_worker(is_asked=False)
    vars(worker.model_runner.speculator.speculative_config).update(option)
    speculator = load(worker).model_runner.speculator
    assert speculator.draft_logits is None and "sample_draft" not in vars(speculator)
    assert worker.model_runner.sampler.specdec_jit.work == "samples tokens and verifies drafts"


def repeating(worker, settings, p, q, steps):
    """Each request's text, when every row of the target is `p` and of the drafter `q`."""
    count = len(settings)
    step = Step(worker, list(map(Request, settings)), logits=p.expand(count, DRAFTS + 1, -1))
    made = [[] for _ in settings]
    for _ in range(steps):
        step.use_drafts(draw(step, q.expand(count, DRAFTS, -1), is_parallel=False))
        step.advance(output := step.run())
        made = [a + b for a, b in zip(made, texts(output), strict=True)]
    assert not worker.model_runner.sampler.specdec_jit.faults.tensor.any()
    return made, step


def logits_of(law):
    return torch.tensor(law + [0.0] * (SIZE - len(law)), device=DEVICE).log()


@pytest.mark.parametrize("is_tested", [True, False], ids=["tested", "later"])
def test_the_text_follows_the_penalised_target_while_the_drafts_are_tuned(is_tested, monkeypatch):
    monkeypatch.setenv(KEEP, "3")
    monkeypatch.setattr(hooks.VLLM, "is_tested", lambda: is_tested)
    monkeypatch.setattr(hooks.trial, "compare", lambda *_: None)
    np.random.seed(0)  # for the seeds that vLLM gives its requests
    worker, p = loaded(slots=500, is_asked=False), logits_of(P)
    made, _ = repeating(worker, [{"presence_penalty": 1.0}] * 500, p, p / 3, steps=3)
    outcomes = torch.tensor([own[0] * 16 + own[1] * 4 + own[2] for own in made])

    def law(penalty):
        chances = []
        for text in itertools.product(range(4), repeat=3):
            rows = torch.stack([p[:4].cpu()] * 3)
            for n in range(3):
                rows[n, list(set(text[:n]))] -= penalty
            chances.append(rows.softmax(-1)[range(3), text].prod())
        return torch.stack(chances)

    assert follows(outcomes, law(1.0)) and not follows(outcomes, law(0.0))
    plugin = worker.model_runner.sampler.specdec_jit
    assert "draws, tunes and verifies" in plugin.work and (plugin.teacher.tuner.scales != 1).any()
    assert bool((plugin.slots.routes & NEEDS_Q).any()) == is_tested


def test_drafts_follow_the_penalties():
    worker, row = loaded(is_asked=False), -torch.arange(SIZE, device=DEVICE) / 8.0
    settings = [{"temperature": 0.0, "presence_penalty": 2.0}, {"temperature": 0.0}]
    made, _ = repeating(worker, settings, row, row, steps=2)
    assert made == [list(range(8)), [0] * 8]


def test_a_seeded_text_depends_on_nothing_else():
    p, seeded = logits_of(P), [{"seed": n, "top_p": 0.9} for n in range(8)]
    worker = loaded(is_asked=False)
    alone, _ = repeating(worker, seeded, p, p, steps=3)
    beside_others, _ = repeating(worker, [*seeded, {}, {"top_k": 2}], p, logits_of(Q), steps=12)
    undrafted = Step(worker, [Request(own, 0) for own in seeded], logits=p.expand(8, 4, -1))
    plain = []
    for _ in range(12):
        undrafted.advance(output := undrafted.run())
        plain.append(output.sampled_token_ids[:, 0])
    for wanted, *others in zip(torch.stack(plain, 1).tolist(), alone, beside_others, strict=False):
        assert all(own[:12] == wanted[: len(own)] for own in others)
    assert sum(map(len, alone)) > 0.85 * 8 * 12  # The argmax would stand half of the time.


@pytest.mark.skipif(not SCALES_DRAFTS, reason="this release has no draft_temperature_scale")
def test_a_draft_temperature_of_the_user_is_not_tuned():
    worker, p = loaded(scale=0.5), logits_of(P)
    _, step = repeating(worker, [{}] * 8, p, p, steps=4)
    probs = worker.model_runner.speculator.draft_logits.q.values[step.slots[0], 0, :4]
    torch.testing.assert_close(probs, (2 * p[:4]).softmax(-1))
    assert "draws and verifies" in worker.model_runner.sampler.specdec_jit.work
