"""One step of the plugin, against vLLM's own samplers on the same batch."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from platform_setup import DEVICE, HAS_GPU
from steps import (
    DRAFTS,
    END_THINK,
    SCALES_DRAFTS,
    THINK,
    Request,
    Step,
    load,
    make_worker,
    reported_logprobs,
    texts,
)
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor
from vllm.v1.worker.gpu.sample.logprob import compute_topk_scores

import oracle
from helpers import DTYPES, INF, NAN, follows
from specdec_jit import Sampling, verify_chain
from specdec_jit._launch import export
from specdec_jit._plugins.core import faults
from specdec_jit._plugins.vllm import part

SIZE = 1100
LOADING = "admit", "catch_up"  # the launches of a start-up
GREEDY = {"temperature": 0.0}
SAMPLED = [
    {},
    {"temperature": 0.7, "top_k": 4, "top_p": 0.9},
    {"temperature": 1.5, "min_p": 0.4, "top_p": 0.7},
    {"top_k": 2},
]
EDITS = [
    {"presence_penalty": 0.7, "frequency_penalty": 0.2, "repetition_penalty": 1.13},
    {"logit_bias": {3: 2.4, 1099: 11.9}},
    {"allowed_token_ids": [0, 4, 7, 1050]},
    {"min_tokens": 3, "stop_token_ids": [0, 1, 2, 3]},
    {"_bad_words_token_ids": [[4], [5], [6, 7]]},
    {"thinking_token_budget": 5},
    {"extra_args": {"even": True}},
]
LOGPROBS = [{"logprobs": 0}, {"logprobs": 3}, {"logprobs": 70}, {"logprob_token_ids": [9, 1000]}]


class EvenIds(LogitsProcessor):
    """A custom processor that allows even ids alone, and notes the slots that it is shown."""

    def __init__(self):
        self.wanted, self.shown = torch.zeros(12, dtype=torch.bool, device=DEVICE), []

    def add_request(self, req_idx, sampling_params):
        self.wanted[req_idx] = wanted = bool(sampling_params.extra_args)
        return wanted

    def apply(self, logits, ctx):
        self.shown.append(ctx.idx_mapping_np.tolist())
        odd = torch.arange(logits.shape[1], device=DEVICE) % 2 == 1
        return logits.masked_fill(self.wanted[ctx.expanded_idx_mapping, None] & odd, -torch.inf)


@pytest.fixture(autouse=True)
def _split_small_batches_too(monkeypatch):
    monkeypatch.setattr(part, "_MOST_SHARE", 0.5)
    monkeypatch.setattr(part, "_FEWEST_ROWS_SPARED", 0)


def attached(size=SIZE, **options):
    worker = load(make_worker(size, **options))
    worker.model_runner.sampler.specdec_jit.end_warm_up()
    return worker


@st.composite
def batches(draw, kinds, extras):
    def request():
        own = draw(st.sampled_from(kinds)) | {"seed": draw(st.integers(-(2**63), 2**63 - 1))}
        for choices in extras:
            own |= draw(st.sampled_from(choices + [{}] * len(choices)))
        prompt_left = draw(st.sampled_from([0, 0, 0, 0, 1, 3]))
        drafts = draw(st.integers(0, DRAFTS)) if has_drafts and prompt_left < 2 else 0
        return Request(own, drafts, prompt_left)

    has_drafts = draw(st.sampled_from([True, True, False]))
    return [request() for _ in range(draw(st.integers(1, 6)))]


def assert_equal_to_stock(step, requests=None):
    ours, stock = step.run(), step.run(stock=True)
    for name in ("sampled_token_ids", "num_sampled", "num_rejected"):
        own, wanted = getattr(ours, name), getattr(stock, name)
        assert (own.shape, own.dtype) == (wanted.shape, wanted.dtype)
    reported = [reported_logprobs(output, step.requests) for output in (ours, stock)]
    for n in range(len(step.requests)) if requests is None else requests:
        assert texts(ours)[n] == texts(stock)[n]
        assert ours.num_rejected[n] == stock.num_rejected[n]
        assert_same_logprobs(*(own.get(n) for own in reported))
    return ours


def assert_same_logprobs(*reported):
    """vLLM lists tied tokens in any order, so an id counts only if its value stands alone."""
    for ids, values, _ in filter(None, reported):
        assert all(len({*own[1:]}) == len(own) - 1 and min(own) >= 0 for own in ids.tolist())
        is_tied = (values[:, :, None] == values[:, None, 1:]).sum(-1) > 1
        is_tied |= values == values[:, -1:]
        ids[:, 1:].masked_fill_(is_tied[:, 1:], -1)
    torch.testing.assert_close(*reported)


@settings(max_examples=30)
@given(
    requests=batches([GREEDY], [EDITS, LOGPROBS]),
    mode=st.sampled_from(["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]),
    dtype=st.sampled_from(DTYPES),
    adaptive=st.booleans(),
    sampled=st.booleans(),
)
def test_greedy_requests_get_what_stock_gives(requests, mode, dtype, adaptive, sampled):
    options = {"logprobs_mode": mode, "custom_logits_processors": [EvenIds()]}
    worker = attached(adaptive=adaptive, sampled=sampled, **options)
    assert_equal_to_stock(Step(worker, requests, dtype))
    assert not worker.model_runner.sampler.specdec_jit.faults.tensor.any()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
def test_every_way_to_logprobs_mixes_in_a_batch(mode, dtype):
    extras = [*LOGPROBS, {}, *(own | LOGPROBS[1] for own in EDITS[:5])]
    assert_equal_to_stock(
        Step(attached(logprobs_mode=mode), [Request(GREEDY | own, 1) for own in extras], dtype)
    )


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
def test_edits_follow_the_text_whichever_sampler_extends_it(mode, launches):
    everything = GREEDY | EDITS[0] | EDITS[1] | {"logprobs": 20}
    requests = [
        Request(everything | {"min_tokens": 6, "stop_token_ids": [3, 4]}),
        Request(everything, 1, prompt=(5, 6, 6, 7, 7, 7), resumed=4),
        Request(GREEDY | {"frequency_penalty": 1.0}, prompt_left=1),
        Request(GREEDY),
    ]
    step, seen = Step(attached(logprobs_mode=mode), requests), []
    for turn in range(6):
        output = step.run(stock=True) if turn in (2, 3) else assert_equal_to_stock(step)
        seen.append(texts(output))
        step.advance(output)
    assert launches == [*LOADING, "admit", *["catch_up", "verify"] * 4]
    assert [len({str(own) for own in each}) > 1 for each in zip(*seen, strict=True)] == [1, 1, 1, 0]


def test_a_grammar_that_allows_only_a_stop_token_overrides_the_minimum_length():
    own = GREEDY | EDITS[3] | {"structured_outputs": StructuredOutputsParams(regex="a")}
    only_a_stop = torch.eye(SIZE, device=DEVICE)[2].log().expand(1, DRAFTS + 1, SIZE)
    step = Step(attached(), [Request(own, 0)], logits=only_a_stop)
    assert texts(assert_equal_to_stock(step)) == [[2]]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("neighbour", [{}, LOGPROBS[1], LOGPROBS[1] | EDITS[4]], ids=len)
def test_bans_and_forced_tokens_need_no_copy(dtype, neighbour, launches):
    """That is unless one of the requests that have any needs its rows as they were."""
    allowed, banned, forced = EDITS[2], EDITS[4], EDITS[5]
    extras = (
        allowed | EDITS[0] | EDITS[1],
        banned | EDITS[3],
        forced | allowed | EDITS[0],
        neighbour,
    )
    step = Step(attached(), [Request(GREEDY | own) for own in extras], dtype)
    launches.clear()
    assert texts(assert_equal_to_stock(step))[2][0] == END_THINK
    assert ("copy" in launches) == (len(neighbour) == 2)


@pytest.mark.parametrize(
    "edit",
    [
        {"logit_bias": {END_THINK: -INF}},
        {"min_tokens": 3, "stop_token_ids": [END_THINK]},
        {"repetition_penalty": 1e12},
    ],
    ids=lambda edit: next(iter(edit)),
)
def test_no_edit_undoes_a_thinking_budget(edit):
    request = Request(GREEDY | EDITS[5] | edit, prompt=(END_THINK, THINK, 5, 6, 7, 8, 9))
    assert texts(assert_equal_to_stock(Step(attached(), [request])))[0][0] == END_THINK


def test_a_prompt_may_hold_ids_outside_the_vocabulary():
    worker, prompt = attached(), (5, 6, 7, 8, 9, 10)
    step = Step(worker, [Request(GREEDY | EDITS[0], prompt=prompt)])
    wanted = texts(step.run())
    step = Step(worker, [Request(GREEDY | EDITS[0], prompt=(SIZE, *prompt))], logits=step.target)
    assert texts(step.run())[0][0] == wanted[0][0]
    assert not worker.model_runner.sampler.specdec_jit.faults.tensor.any()


def by_the_library(step, logits, rule, **changes):
    """`verify_chain` at each request's own settings, seed and position."""

    def each(name, default):
        return torch.tensor([r.settings.get(name, default) for r in step.requests], device=DEVICE)

    own = {"temperature": each("temperature", 1.0), "top_k": each("top_k", 0)}
    own |= {"top_p": each("top_p", 1.0), "min_p": each("min_p", 0.0), "seed": each("seed", 0)}
    offset = torch.tensor(step.positions + 1, device=DEVICE)
    real = [[j < r.drafts and not r.prompt_left for j in range(DRAFTS)] for r in step.requests]
    result = verify_chain(
        logits,
        step.tokens.where(torch.tensor(real, device=DEVICE), -1),
        step.draft,
        draft_temperature=None if step.draft is None else own["temperature"],
        rule=rule,
        sampling=Sampling(**own | changes, offset=offset, convention="vllm"),
    )
    rows = zip(result.tokens.tolist(), step.requests, strict=True)
    return [[t for t in row if t >= 0 and request.prompt_left < 2] for row, request in rows]


@given(
    requests=batches([GREEDY, *SAMPLED], []),
    rule=st.sampled_from(["token", "block"]),
    sampled=st.booleans(),
    dtype=st.sampled_from(DTYPES),
    size=st.sampled_from([SIZE, 1031]),
)
def test_a_step_is_verify_chain_under_vllms_convention(requests, rule, sampled, dtype, size):
    worker = attached(size, method="block" if rule == "block" else "standard", sampled=sampled)
    target = (torch.randn(len(requests), DRAFTS + 1, size, device=DEVICE) * 3).round().to(dtype)
    step = Step(worker, requests, logits=target)
    assert texts(step.run()) == by_the_library(step, target, rule)


@settings(max_examples=25)
@given(requests=batches(SAMPLED, [EDITS]), sampled=st.booleans(), adaptive=st.booleans())
def test_a_seeded_request_does_not_depend_on_its_neighbours_or_on_raw_logprobs(
    requests, sampled, adaptive
):
    worker = attached(sampled=sampled, adaptive=adaptive, custom_logits_processors=[EvenIds()])
    step = Step(worker, requests)
    together, kept = texts(step.run()), step.edited_by_vllm().isfinite()
    for n, text in enumerate(together):
        assert all(kept[n, depth, token] for depth, token in enumerate(text))
    first = dataclasses.replace(requests[0], settings=requests[0].settings | {"logprobs": 1})
    alone = Step(worker, [first], logits=step.target[:1])
    alone.tokens = step.tokens[:1]
    alone.batch = alone._input_batch()
    if sampled:
        worker.model_runner.speculator.draft_logits.values[alone.slots] = step.draft[:1]
    assert texts(alone.run()) == together[:1]


def edited_by_the_oracle(step):
    """The rows after penalties and biases alone."""
    rows = step.target.float().cpu()
    for own, drafts, request in zip(rows, step.tokens.tolist(), step.requests, strict=True):
        biases = request.settings.get("logit_bias", {})
        edits = request.settings | {"bias_ids": biases.keys(), "bias_values": biases.values()}
        for depth, row in enumerate(own):
            row[:] = oracle.edited(row, drafts[:depth], request.prompt, (), "vllm", **edits)
    return rows.to(DEVICE)


@settings(max_examples=15)
@given(requests=batches(SAMPLED[1:], [EDITS[:3]]), sampled=st.booleans(), adaptive=st.booleans())
def test_processed_logprobs_describe_the_rows_that_were_sampled(requests, sampled, adaptive):
    for request in requests:
        request.settings["logprobs"] = 5
    step = Step(
        attached(logprobs_mode="processed_logprobs", sampled=sampled, adaptive=adaptive), requests
    )
    output, rows = step.run(), step.edited_by_vllm()
    unfiltered = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
    of_the_copy = by_the_library(step, rows, "token", **unfiltered)
    in_place = by_the_library(step, edited_by_the_oracle(step), "token")
    for n, request in enumerate(requests):
        is_copied = "allowed_token_ids" in request.settings
        assert texts(output)[n] == (of_the_copy if is_copied else in_place)[n]
    for n, (ids, values, ranks) in reported_logprobs(output, requests).items():
        text = texts(output)[n]
        wanted = rows[n, : len(text)].log_softmax(-1).cpu()
        assert ids[:, 0].tolist() == text and values[:, 0].isfinite().all()
        torch.testing.assert_close(values, wanted.gather(1, ids))
        torch.testing.assert_close(values[:, 1:], wanted.topk(5).values)
        assert torch.equal(ranks, (wanted >= wanted.gather(1, ids[:, :1])).sum(1))


@settings(max_examples=8)
@given(
    requests=batches([SAMPLED[1], SAMPLED[3]], [EDITS[:3], LOGPROBS[:2]]),
    sampled=st.booleans(),
    most_rows=st.sampled_from([8, 1000]),
)
def test_each_token_comes_with_the_mask_that_it_was_drawn_from(requests, sampled, most_rows):
    worker = attached(
        logprobs_mode="processed_logprobs", return_sampling_mask=True, sampled=sampled
    )
    worker.model_runner.sampler.specdec_jit.samplers.calls.most_copied_rows = most_rows
    step = Step(worker, requests)
    output, rows = step.run(), step.edited_by_vllm()
    assert texts(output) == by_the_library(step, rows, "token", temperature=1.0, top_k=0, top_p=1.0)
    masks, stock = output.sampling_mask_tensors, step.run(stock=True).sampling_mask_tensors
    assert masks[3:] == stock[3:] and masks.token_ids.shape == stock.token_ids.shape
    lists, scores = (
        masks.tolists(output.num_sampled.cpu().numpy()),
        reported_logprobs(output, requests),
    )
    for n, text in enumerate(texts(output)):
        own = lists.slice_request(n, len(text)) if text else None
        for depth, token in enumerate(text):
            listed = own.to_nested_list()[depth]
            assert listed == rows[n, depth].isfinite().nonzero().flatten().tolist()
            assert token in listed
            if n in scores:
                torch.testing.assert_close(
                    scores[n][1][depth, 0], rows[n, depth].log_softmax(-1)[token].cpu()
                )


def test_with_fixed_drafts_a_seeded_text_does_not_depend_on_speculation():
    worker, own = attached(), [SAMPLED[n % 4] | {"seed": n} for n in range(12)]
    step = Step(worker, [Request(each) for each in own])
    speculated = texts(step.run())
    assert max(map(len, speculated)) > 2
    for depth in range(DRAFTS + 1):
        later = [Request(each, 0, prompt=(5,) * (6 + depth)) for each in own]
        plain = texts(Step(worker, later, logits=step.target.roll(-depth, 1)).run())
        assert all(
            text[depth:][:1] in ([], token) for text, token in zip(speculated, plain, strict=True)
        )


@pytest.mark.parametrize(
    ("sampled", "method"), [(False, "standard"), (True, "standard"), (True, "block")]
)
def test_the_law_of_edited_requests_is_vllms(sampled, method):
    own, trials = SAMPLED[1] | {"logit_bias": {9: 3.0}}, 4000 if HAS_GPU else 300
    worker = attached(16, slots=trials, sampled=sampled, method=method)
    rows = torch.linspace(9, 5, 16, device=DEVICE).expand(trials, DRAFTS + 1, 16)
    step = Step(worker, [Request(own | {"seed": n}, 2) for n in range(trials)], logits=rows)
    first = step.run().sampled_token_ids[:, 0]
    edited = Step(worker, [Request(own)], logits=rows[:1]).edited_by_vllm()[0, 0]
    assert follows(first, edited.softmax(-1))
    assert not follows(first, (edited * 0.2).softmax(-1))


@pytest.fixture
def launches(monkeypatch):
    """The names of our kernels as they are launched."""
    names = []

    def noting(self, *args, **keywords):
        names.append(self.name.removeprefix("vllm_"))
        launch(self, *args, **keywords)

    launch = export.Export.launch
    monkeypatch.setattr(export.Export, "launch", noting)
    monkeypatch.delattr(export._Layout, "made_plain")  # a step never takes the gate's slow way
    return names


def test_only_the_requests_that_need_it_are_copied(launches):
    custom = EvenIds()
    extras = {}, EDITS[-1], EDITS[0], EDITS[2] | EDITS[-1], EDITS[5], {}
    requests = [Request(GREEDY | own) for own in extras]
    step = Step(attached(custom_logits_processors=[custom]), requests)
    assert END_THINK in texts(assert_equal_to_stock(step))[4]
    assert launches == [*LOADING, "admit", "catch_up", "verify", "copy", "verify"]
    assert custom.shown[0] == step.slots[[1, 3, 4]].tolist()

    step.runner.sampler.specdec_jit.samplers.calls.most_copied_rows = 2 * (DRAFTS + 1)
    custom.shown.clear()
    assert_equal_to_stock(step)
    assert custom.shown[:2] == [step.slots[[1, 3]].tolist(), step.slots[[4]].tolist()]


def test_the_warm_up_is_not_reported(messages):
    worker = load(make_worker(SIZE))
    broken = torch.full((1, DRAFTS + 1, SIZE), NAN, device=DEVICE)
    for _ in range(2):
        texts(Step(worker, [Request(GREEDY)], logits=broken).run())
    assert worker.model_runner.sampler.specdec_jit.faults.tensor.any()
    worker.model_runner.sampler.specdec_jit.end_warm_up()
    Step(worker, [Request(GREEDY)]).run()
    assert not messages


def test_a_slot_forgets_its_last_request(launches):
    worker = attached(slots=2)
    Step(worker, [Request(EDITS[0] | EDITS[3] | LOGPROBS[1] | {"logit_bias": {77: 9, 78: 99}})] * 2)
    assert Step(worker, [Request(SAMPLED[1])] * 2).run().logprobs_tensors is None
    assert launches == [*LOADING, "admit", "verify"]
    assert_equal_to_stock(Step(worker, [Request(GREEDY), Request(GREEDY | {"logit_bias": {3: 1}})]))


@pytest.mark.gpu
@pytest.mark.parametrize("drafts", [0, DRAFTS])
def test_a_step_is_one_launch_and_never_waits(drafts):
    worker = attached()
    plain = Step(worker, [Request(SAMPLED[1], drafts)] * 4)
    plain.run()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        plain.run()
        torch.cuda.synchronize()
    assert sum(e.device_type == torch.autograd.DeviceType.CUDA for e in profile.events()) == 1

    extras = {}, EDITS[0], EDITS[2], LOGPROBS[1], LOGPROBS[3]
    mixed = Step(worker, [Request(SAMPLED[1] | own, drafts) for own in extras])
    mixed.run()
    torch.cuda.set_sync_debug_mode("error")
    try:
        worker.model_runner.sampler.add_request(mixed.slots[1], SamplingParams(**EDITS[0]))
        worker.model_runner.sampler.apply_staged_writes()
        mixed.run()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("drafts", [0, DRAFTS])
@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("others", [1, 5], ids=["most", "few"])
def test_watermarked_requests_get_vllms_own_tokens(others, adaptive, drafts, launches):
    marked = Request({"watermarking": True, "logprobs": 1}, drafts)
    seeded = Request({"watermarking": False, "seed": 3}, min(drafts, 1))
    requests = [marked, *[Request(GREEDY | {"logprobs": 2}, drafts)] * others, seeded]
    assert_equal_to_stock(Step(attached(watermark_key=7, adaptive=adaptive), requests))
    assert ("verify" in launches) == (others == 5)


@pytest.mark.parametrize("drafts", [0, DRAFTS])
def test_a_replayed_trace_is_emitted(drafts):
    requests = [Request(GREEDY, drafts)] * 3 + [
        Request({"trace_decode_token_ids": [77, 78]}, drafts)
    ]
    assert (
        texts(assert_equal_to_stock(Step(attached(enable_trace_replay=True), requests)))[3][0] == 77
    )


def test_a_sharded_draft_cache_is_read_by_its_own_rows():
    worker = attached(sampled=True)
    step = Step(worker, [Request({"seed": n}) for n in range(5)])
    whole, cache = texts(step.run()), worker.model_runner.speculator.draft_logits
    undrafted = Step(
        attached(sampled=True), [Request({"seed": n}, 0) for n in range(5)], logits=step.target
    )
    slots = torch.tensor(step.slots, device=DEVICE)
    # The last two requests have no row: one is another rank's, and one has lost its row.
    cache.values, cache.inverse_row_mapping = step.draft[[2, 0, 1]], slots[[2, 0, 1]].int()
    cache.row_mapping = torch.full((12,), -1, device=DEVICE).int()
    cache.row_mapping[slots] = torch.tensor([1, 2, 0, -1, 1], device=DEVICE).int()
    output = step.run()
    assert texts(output) == whole[:3] + texts(undrafted.run())[3:]
    assert output.num_rejected[3:].tolist() == [DRAFTS] * 2


def test_a_narrower_draft_cache_does_not_cut_the_target():
    worker = attached(sampled=True)
    extras = {}, EDITS[0] | EDITS[1] | LOGPROBS[1], EDITS[4], {"temperature": 0.7}
    step = Step(worker, [Request(GREEDY | own) for own in extras])
    cache = worker.model_runner.speculator.draft_logits
    cache.values, step.logits[:, 1050] = cache.values[..., :1000], 50
    assert texts(step.run()) == [[1050]] * 4


@pytest.mark.skipif(not SCALES_DRAFTS, reason="this vLLM has no draft_temperature_scale")
@pytest.mark.parametrize("method", ["standard", "block"])
def test_dense_drafts_may_have_a_scaled_temperature(method):
    law, count = torch.tensor([0.5, 0.3, 0.2] + [0.0] * 13, device=DEVICE), 1500
    worker = attached(16, slots=count, sampled=True, scale=0.5, method=method)
    rows = law.log().expand(count, DRAFTS + 1, -1)
    step = Step(worker, [Request({"seed": n}) for n in range(count)], logits=rows)
    assert follows(step.run().sampled_token_ids[:, 0], law)
    worker.model_runner.sampler.specdec_jit.slots.draft_temperature.fill_(1)
    assert not follows(step.run().sampled_token_ids[:, 0], law)


@pytest.mark.parametrize(
    ("extreme", "token"),
    [
        ({"logit_bias": {40: INF}}, 40),
        ({"logit_bias": {40: 1e39}}, 40),
        *(({"repetition_penalty": value}, 20) for value in (1e31, 1e300)),
        *(({"repetition_penalty": value}, 8) for value in (1e-35, 1e-300)),
    ],
    ids=str,
)
def test_extreme_values_give_stocks_token(extreme, token):
    logits = torch.full((1, DRAFTS + 1, SIZE), -1.0, device=DEVICE)
    logits[..., [5, 8, 20]] = logits.new_tensor([9, 2, 3])
    own = GREEDY | {"min_tokens": 9, "stop_token_ids": [5]} | extreme
    step = Step(attached(), [Request(own, 0)], logits=logits)
    assert texts(assert_equal_to_stock(step)) == [[token]]
    assert not step.runner.sampler.specdec_jit.faults.tensor.any()


@pytest.mark.parametrize("drafts", [0, DRAFTS])
def test_an_infinite_logit_wins_and_a_nan_never_does(drafts):
    logits = torch.zeros(2, DRAFTS + 1, SIZE, dtype=torch.float16, device=DEVICE)
    logits[..., 5] = 30
    step = Step(attached(), [Request(GREEDY, drafts)] * 2, logits=logits)
    step.logits[0, 40], step.logits[drafts + 1, 9] = INF, NAN
    assert texts(step.run()) == [[40], [5] * (drafts + 1)]


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
def test_under_batch_invariance_logprobs_have_the_bits_of_a_prompts(mode, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    requests = [Request(GREEDY | own) for own in ({"logprobs": 2}, {}, {}, {"logprobs": 2})]
    logits = torch.randn(4, DRAFTS + 1, SIZE, device=DEVICE).bfloat16()
    step = Step(attached(logprobs_mode=mode), requests, logits=logits)
    for n, (ids, values, _) in reported_logprobs(step.run(), requests).items():
        rows = logits[n, : len(ids)].to(logits.dtype if "raw" in mode else torch.float32)
        in_a_prompt = compute_topk_scores(rows, 2, ids[:, 0].to(DEVICE)).logprobs
        assert torch.equal(values, in_a_prompt.cpu())


def test_admitting_many_requests_is_one_launch(launches):
    Step(attached(), [Request(EDITS[0])] * 11 + [Request({})])
    assert launches == [*LOADING, "admit"]


def test_a_broken_row_is_counted_and_logged_at_a_later_step(messages, monkeypatch):
    monkeypatch.setenv("VLLM_COMPUTE_NANS_IN_LOGITS", "1")
    monkeypatch.setattr(faults, "_SECONDS_BETWEEN_WARNINGS", 0)
    worker = attached()
    requests = [Request(GREEDY), Request(SAMPLED[1]), Request(GREEDY, 0, prompt_left=3)]
    step = Step(worker, requests)
    healthy = texts(step.run())
    step.logits[DRAFTS + 1] = step.logits[-1, 9] = NAN  # no token comes of the second
    output = step.run()
    assert texts(output) == [healthy[0], [0], []] and not messages
    assert output.num_nans.nonzero().flatten().tolist() == [DRAFTS + 1, len(step.logits) - 1]
    for count in (1, 2):
        texts(step.run())
        assert f"flagged {count} steps" in messages[-1] and len(messages) == count
    assert "BAD_TARGET" in messages[-1] and "requests: request 1." in messages[-1]
