"""The plugin draws probabilistic drafts where it can, and else leaves vLLM its dense cache."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from platform_setup import DEVICE
from steps import DRAFTS, SCALES_DRAFTS, Request, Step, load, make_worker
from vllm.v1.worker.gpu.spec_decode import speculator as vllms_speculator
from vllm.v1.worker.gpu.spec_decode.dspark.speculator import DSparkSpeculator
from vllm.v1.worker.gpu.spec_decode.eagle.speculator import EagleSpeculator

import oracle
from helpers import P, Q, follows
from ops.test_propose import dense
from specdec_jit import SparseProbs
from specdec_jit._plugins.core.settings import KEEP

SIZE = 12


def loaded(**options):
    return load(drafting_worker(**options))


def drafting_worker(kind=EagleSpeculator, is_sharded=False, slots=12, **options):
    """The drafter's hidden states are its logits."""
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
        model=SimpleNamespace(compute_logits=lambda states: states),
    )
    worker.load_model = lambda: runner.speculator._init_draft_logits(None)
    return worker


def draw(step, logits, is_parallel):
    """`logits` has a row for each request and draft. vLLM pads its batch with a slot of -1."""
    speculator = step.runner.speculator
    slots, positions = (torch.tensor([*x, -1], device=DEVICE) for x in (step.slots, step.positions))
    logits, steps = torch.cat([logits, logits[:1]]), torch.arange(DRAFTS, device=DEVICE)

    def sample(rows, positions, slots, nodes):
        return speculator.sample_draft(rows, positions, slots, None, None, nodes, None)

    if is_parallel:
        rows = logits.flatten(0, 1), (positions[:, None] + steps).flatten()
        tokens = sample(*rows, slots.repeat_interleave(DRAFTS), steps.repeat(len(slots)).int())
    else:
        tokens = torch.stack([sample(logits[:, j], positions + j, slots, j) for j in steps], 1)
    assert tokens.dtype == torch.int64 and not tokens.view(-1, DRAFTS)[-1].any()
    return tokens.view(-1, DRAFTS)[:-1]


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


@pytest.mark.parametrize("method", ["standard", "block"])
def test_the_text_follows_the_target(method, monkeypatch):
    monkeypatch.setenv(KEEP, "3")
    count, padding = 600, [0.0] * (SIZE - len(P))
    p, q = (torch.tensor(law + padding, device=DEVICE).log() for law in (P, Q))
    requests = [Request({"seed": n}) for n in range(count)]
    step = Step(
        loaded(slots=count, method=method), requests, logits=p.expand(count, DRAFTS + 1, -1)
    )
    step.use_drafts(draw(step, q.expand(count, DRAFTS, -1), is_parallel=False))
    tokens = step.run().sampled_token_ids
    assert follows(step.tokens, [0, *Q[1:]]) and follows(tokens[tokens >= 0], P)
    assert not follows(tokens[tokens >= 0], Q) and (tokens[:, 1] >= 0).any()
    assert not step.runner.sampler.specdec_jit.faults.tensor.any()
