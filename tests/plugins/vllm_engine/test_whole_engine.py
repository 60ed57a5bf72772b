"""The plugin in a running vLLM. With a GPU, compilation and CUDA graphs are on."""

import random
import re
from collections import Counter

import engines
import pytest
import scipy.stats
import torch
import vllm
from engines import has_lists, use_sampler
from platform_setup import HAS_GPU
from test_filter_kernels import falls_short
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import gather_draft_sampled

import oracle
from specdec_jit._bench import made_up
from specdec_jit._plugins.core.settings import KEEP

SAMPLED = {"draft_sample_method": "probabilistic"}
ENGINES = {
    "defaults": {},
    "fixed drafts": {"draft_temperature_scale": 0.0},
    "dense cache": SAMPLED | {"rejection_sample_method": "block"},
    "adaptive": SAMPLED | {"enable_adaptive_verification": True},  # it needs CUDA graphs
}
TOKENS = 24 if HAS_GPU else 6


def pose_as_a_later_release(patch):
    """The plugin then compares a real configuration with its defaults, and runs its trial."""
    init = Sampler.__init__

    def with_an_attribute(self, vllm_config, *args, **keywords):
        init(self, vllm_config, *args, **keywords)
        self.hints = [vllm_config.speculative_config.use_local_argmax_reduction, self.req_states]

    patch.setattr(Sampler, "__init__", with_an_attribute)
    patch.setattr(vllm, "__version__", "0.99.0")


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=[pytest.mark.gpu] if name == "adaptive" else [])
        for name in ENGINES
    ],
)
def llm(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        patch.setenv(KEEP, "0" if request.param == "dense cache" else "")
        if request.param == "dense cache":
            pose_as_a_later_release(patch)
        sleeps = {"enable_sleep_mode": HAS_GPU and request.param == "defaults"}
        engine = engines.start(tmp_path_factory.mktemp("model"), ENGINES[request.param], **sleeps)
    assert has_lists(runner_of(engine)) == (request.param in ("defaults", "adaptive"))
    engine.name = request.param
    flagged = runner_of(engine).sampler.specdec_jit.faults.tensor
    yield engine
    assert not flagged.any()
    engine.llm_engine.engine_core.shutdown()


def prompts(*sizes):
    return [{"prompt_token_ids": ids} for ids in made_up.prompts(*sizes)]


def runner_of(llm):
    return llm.llm_engine.model_executor.driver_worker.model_runner


def generate(llm, variant, settings, *mixins):
    use_sampler(runner_of(llm), variant, *mixins)
    requests = [SamplingParams(max_tokens=TOKENS, ignore_eos=True, **own) for own in settings]
    texts = prompts(len(requests), 44 if HAS_GPU else 11)
    return [output.outputs[0] for output in llm.generate(texts, requests, use_tqdm=False)]


EXTRAS = [
    {},
    {"presence_penalty": 0.5, "frequency_penalty": 0.3, "repetition_penalty": 1.2},
    {"logprobs": 2},
    {"logit_bias": {7: 15.0}, "min_tokens": 2, "logprobs": 0},
    {},
    {"allowed_token_ids": list(range(0, 500, 7))},
    {},
]


def scores_of(output, top):
    """The listed values, and the ids and ranks that no tie leaves open.

    A token that ends the `top` likeliest may be tied with one that they leave out.
    """
    scores = []
    for token, listed in zip(output.token_ids, output.logprobs or (), strict=False):
        values = sorted((own.logprob for own in listed.values()), reverse=True)
        clear = {value for value in values if values.count(value) == 1} - {*values[top - 1 : top]}
        scores += [listed[token].logprob, *values[:top]]
        scores += [
            n for i, own in sorted(listed.items()) if own.logprob in clear for n in (i, own.rank)
        ]
    return scores


def test_greedy_text_and_logprobs_equal_stock(llm):
    settings = [{"temperature": 0.0} | EXTRAS[n % 7] for n in range(300 if HAS_GPU else 4)]
    preempted = engines.counted(llm, "num_preemptions")
    ours = generate(llm, "plugin", settings)
    assert engines.counted(llm, "num_preemptions") > preempted
    assert engines.counted(llm, "spec_decode_num_accepted_tokens") > 0
    had_lists = has_lists(runner_of(llm))
    stock = generate(llm, "stock", settings)
    assert has_lists(runner_of(llm)) == had_lists
    differing = {}
    for n, (a, b) in enumerate(zip(ours, stock, strict=True)):
        own, wanted = ([*x.token_ids, *scores_of(x, settings[n].get("logprobs"))] for x in (a, b))
        if own != pytest.approx(wanted, abs=1e-4):
            differing[n] = own, wanted
    # Adaptive verification learns from the first run, so the model sees other batches in the
    # second, and rounds differently. The next test compares greedy tokens on the very same logits.
    is_adaptive = runner_of(llm).rejection_sampler.enable_adaptive_verification
    assert len(differing) < len(ours) if is_adaptive else not differing, str(differing)


def test_the_benchmarks_probe_times_the_steps_and_leaves_no_trace(llm):
    if llm.name != "defaults":
        pytest.skip("one engine shows it")
    kind = type(runner_of(llm).rejection_sampler)
    llm.collective_rpc("probe_start", args=(1, False))
    llm.generate(prompts(1, 4), SamplingParams(max_tokens=TOKENS, ignore_eos=True), use_tqdm=False)
    (figures,) = llm.collective_rpc("probe_stop")
    assert len(figures["host_us"]) == len(figures["step_ms"]) + 1 > 1
    assert type(runner_of(llm).rejection_sampler) is kind


@torch.inference_mode()
def test_only_the_drafter_reads_a_small_copy_of_the_head(llm):
    use_sampler(runner := runner_of(llm), "plugin")
    target, heads = runner.get_model(), runner.sampler.specdec_jit.heads
    states = target.model.embed_tokens.weight[:4]
    whole, drafted = (
        target.compute_logits(states),
        runner.speculator.compute_draft_logits(states, 0),
    )
    assert whole.isfinite().all() and drafted.dtype == whole.dtype
    assert (drafted.isfinite().sum(-1) == (64 if heads.work() else whole.shape[1])).all()
    assert torch.equal(drafted.argmax(-1), whole.argmax(-1))
    assert bool(heads.work()) == (llm.name != "dense cache")


class Audit:
    """Looks up each emitted token in the row that vLLM's own code makes of the same logits.

    Where its filter kernel falls short of its own rule, the rule decides instead.
    """

    def __init__(self):
        self.outside, self.excused, self.ranks, self.wrong_ranks = 0, Counter(), [], []

    def mixin(audit):
        class Audited:
            def __call__(self, logits, batch, *more):
                output = super().__call__(logits, batch, *more)
                audit.check(getattr(self, "sampler", self), logits, batch, output)
                return output

        return Audited

    def check(self, sampler, logits, batch, output):
        slots, depths = batch.expanded_idx_mapping, batch.expanded_local_pos
        ids, positions = gather_draft_sampled(
            *(batch.input_ids, batch.positions, batch.logits_indices),
            *(slots, depths, sampler.req_states.prefill_len.gpu),
        )
        where = slots, batch.idx_mapping, batch.idx_mapping_np, positions, ids, depths
        lengths = batch.seq_lens_cpu_upper_bound.numpy()
        owners = torch.repeat_interleave(batch.cu_num_logits.diff())
        emitted = depths < output.num_sampled[owners]
        rows, uncut = (
            sampler.apply_sampling_params(logits, *where, lengths, skips)[emitted].double()
            for skips in (False, True)
        )
        tokens, states = (
            output.sampled_token_ids[owners, depths][emitted, None],
            sampler.sampling_states,
        )
        heat, top_k, top_p = (
            x.gpu[slots][emitted] for x in (states.temperature, states.top_k, states.top_p)
        )
        is_outside = rows.gather(1, tokens)[:, 0] == -torch.inf
        is_outside |= (heat == 0) & (rows.argmax(-1) != tokens[:, 0])
        is_short = falls_short(uncut, rows > -torch.inf, top_k, top_p)
        self.outside += int((is_outside & ~is_short).sum())
        for n in (is_outside & is_short).nonzero().flatten().tolist():
            by_rule = oracle.law(uncut[n], 1, int(top_k[n]), top_p[n] + 1e-5, convention="vllm")
            self.outside += int(by_rule[tokens[n]] == 0)
            self.excused["masked" if uncut[n].isinf().any() else "whole"] += 1
        judged = (heat > 0) & ~is_short
        self.ranks += ranks_of(tokens[judged], rows[judged].softmax(-1))
        self.wrong_ranks += ranks_of(tokens[judged], (rows[judged] / 1.1).softmax(-1))


def ranks_of(tokens, laws):
    """The mass of likelier tokens and a random part of its peers': uniform under the right law."""
    own = laws.gather(1, tokens)
    above, peers = ((laws * chosen).sum(-1) for chosen in (laws > own, laws == own))
    return (above + torch.rand_like(peers) * peers).tolist()


def mixed_settings(count):
    rng = random.Random(0)
    choices = {
        "temperature": [0.0, 0.7, 1.0, 1.0, 1.6],
        "top_k": [0, 0, 1, 3, 20],
        "top_p": [1.0, 1.0, 0.9, 0.613],
        "min_p": [0.0, 0.0, 0.05],
    }
    return [
        {name: rng.choice(values) for name, values in choices.items()}
        | EXTRAS[n % 7]
        | {"seed": n if n % 4 == 3 else None}
        for n in range(count)
    ]


def test_mixed_requests_follow_vllms_own_law(llm):
    audit, accepted = Audit(), engines.counted(llm, "spec_decode_num_accepted_tokens")
    generate(llm, "plugin", mixed_settings(3000 if HAS_GPU else 4), audit.mixin())
    right, wrong = (
        scipy.stats.kstest(r, "uniform").pvalue for r in (audit.ranks, audit.wrong_ranks)
    )
    print(f"{len(audit.ranks)} tokens, p = {right}, wrong {wrong}; excused: {audit.excused}")
    assert audit.outside == 0 and len(audit.ranks) >= TOKENS
    assert engines.counted(llm, "spec_decode_num_accepted_tokens") > accepted
    if HAS_GPU:  # The CPU emits too few tokens for this. test_steps.py has a law test for it.
        assert right > 1e-4 > wrong


def test_a_seeded_text_does_not_depend_on_the_tuner(llm):
    if llm.name != "defaults":
        pytest.skip("one engine is enough")
    settings, tuner = [{"seed": 3, "top_k": 9}], runner_of(llm).sampler.specdec_jit.teacher.tuner
    tuner.reset()
    (first,) = generate(llm, "plugin", settings)
    assert tuner._tunings[0, 1:].any()
    with torch.inference_mode():
        tuner._tunings[:, 0], tuner._tunings[:, 1] = 0, 1e3  # the argmax
    (again,) = generate(llm, "plugin", settings)
    assert again.token_ids == first.token_ids and not tuner.scales.any()
    tuner.reset()


@pytest.mark.gpu
def test_sleep_frees_the_plugins_tables_and_waking_restores_them(llm):
    from vllm.device_allocator.cumem import CuMemAllocator

    runner = runner_of(llm)
    if not runner.vllm_config.model_config.enable_sleep_mode:
        pytest.skip("this engine cannot sleep")
    settings = [{"temperature": 0.0} | EXTRAS[1], {"seed": 3, "top_k": 9} | EXTRAS[1]]
    before = [generate(llm, "plugin", [own])[0].token_ids for own in settings]
    slots, pooled = runner.sampler.specdec_jit.slots, CuMemAllocator.get_instance().pointer_to_data
    ((head, _),) = runner.sampler.specdec_jit.heads._made.values()
    q = runner.speculator.draft_logits.q
    for tensor in (
        slots.penalties.table,
        runner.sampler.specdec_jit.teacher.tuner._lists,
        q.values,
        head._copy["fields"],
    ):
        assert any(0 <= tensor.data_ptr() - at < own.handle[1] for at, own in pooled.items())
    llm.sleep()
    llm.wake_up()
    assert [generate(llm, "plugin", [own])[0].token_ids for own in settings] == before


def test_a_grammar_is_obeyed(llm):
    if not hasattr(pytest.importorskip("xgrammar"), "GrammarCompiler"):
        pytest.skip("xgrammar is not installed whole")
    pattern = "[a-f]{2}[0-9]{2}"
    use_sampler(runner_of(llm), "plugin")
    requests = [
        SamplingParams(**own, structured_outputs=StructuredOutputsParams(regex=pattern))
        for own in ({"temperature": 0.0}, {"top_k": 3, "top_p": 0.9})
    ]
    free = SamplingParams(temperature=0.0, max_tokens=4)
    outputs = llm.generate(prompts(3, 4), [*requests, free], use_tqdm=False)
    assert [bool(re.fullmatch(pattern, o.outputs[0].text)) for o in outputs] == [True, True, False]
