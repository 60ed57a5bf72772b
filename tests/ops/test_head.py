"""A `DraftHead` lists the head's own logits, and nearly always its best token."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import real_states
from helpers import DTYPES, INF, NAN, capture, made_up_head, misaligned, schedule
from specdec_jit import DraftHead, Sampling, propose
from specdec_jit._ops import head as heads

# For a head, these are the blocks that rescore a row, the blocks that screen, the steps in a chunk
# and the stages of the ring.
SCHEDULES = [(0, 0, 0, 0), (1, 1, 1, 2), (2, 3, 2, 3), (8, 2, 3, 0), (16, 7, 1, 0)]


def logits_of(weight, bias, states, scale=1.0, softcap=None):
    z = (states.double() @ weight.double().T + (0 if bias is None else bias.double())) * scale
    return z if softcap is None else softcap * (z / softcap).tanh()


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_device=False)


def check(lists, rows):
    """Each list is in order and as long as can be, with distinct tokens and their true logits."""
    ids, logits = lists.ids.long(), lists.logits
    is_listed = ids >= 0
    assert (is_listed.sum(-1) == (rows > -INF).sum(-1).clamp(max=ids.shape[-1])).all()
    wanted = rows.gather(-1, ids.clamp(min=0)).where(is_listed, -INF)
    torch.testing.assert_close(logits.double(), wanted, rtol=1e-5, atol=1e-4)
    falls = (logits[..., :-1] > logits[..., 1:]) | (ids.diff() > 0) & (logits.diff() == 0)
    assert (falls | ~is_listed[..., 1:]).all()


def recall(lists, rows):
    return (lists.ids[..., 0] == rows.argmax(-1)).float().mean().item()


@pytest.mark.parametrize(
    ("size", "width", "rows"),
    [(1, 1, 2), (63, 7, 1), (65, 128, 17), (1000, 576, 33), (5003, 200, 97), (300, 2880, 130)],
)
@pytest.mark.parametrize("dtype", DTYPES)
def test_it_lists_the_heads_own_logits(device, size, width, rows, dtype):
    weight, bias, states = made_up_head(size, width, rows, dtype)
    for options in ({"bias": None}, {"bias": bias, "scale": 0.25, "softcap": 5.0}):
        lists = DraftHead(weight, **options)(states)
        true = logits_of(weight, states=states, **options)
        check(lists, true)
        assert recall(lists, true) >= 0.98 - 1 / 128


@given(st.data())
@settings(max_examples=40)
def test_any_small_head_with_many_ties_gives_its_top_tokens(data):
    size, width = data.draw(st.integers(1, 200)), data.draw(st.integers(1, 20))
    keep = data.draw(st.integers(size if size > 64 else 1, 256))
    generator = torch.Generator().manual_seed(data.draw(st.integers(0, 99)))
    weight, states = (
        torch.randint(-1, 2, (n, width), generator=generator) * 1.0 for n in (size, 3)
    )
    values, ids = (states @ weight.T).sort(descending=True, stable=True)
    lists = DraftHead(weight)(states, keep)
    assert_equal(lists.ids[:, :size].long(), ids[:, :keep])
    assert_equal(lists.logits[:, :size], values[:, :keep])
    assert (lists.ids[:, size:] == -1).all() and (lists.logits[:, size:] == -INF).all()


@pytest.mark.parametrize("model", real_states.MODELS)
def test_trained_heads_keep_their_best_token(device, model):
    weight, states = (x.to(device) for x in real_states.load(model))
    true = states @ weight.float().T
    assert recall(DraftHead(weight)(states), true) >= 0.98
    stale = DraftHead(weight.roll(1, 0))
    stale._weight.copy_(weight)
    assert recall(stale(states), true) < 0.5


def test_a_row_depends_on_nothing_else(device):
    weight, bias, states = made_up_head(9000, 300, 300, torch.bfloat16)
    states[7], states[9, 3], states[11, 0] = 0, NAN, INF
    head = DraftHead(weight, bias)
    whole = head(states, 100)
    for rows in (1, 16, 17, 64, 65, 128, 129):
        assert_equal(head(states[-rows:], 100), [x[-rows:] for x in whole])
    assert_equal(head(states.view(3, 100, -1), 100), [x.view(3, 100, -1) for x in whole])
    assert_equal(head(states[5], 100), [x[5] for x in whole])
    assert_equal(head(states, 4), [x[:, :4] for x in head(states)])
    assert head(states[:0]).ids.shape == (0, 64)
    assert (whole.ids[9] == -1).all()


def test_strides_and_the_states_dtype_change_nothing(device):
    weight, bias, states = made_up_head(700, 264, 5, torch.float16)
    expected = DraftHead(weight, bias)(states)
    for change in (misaligned, lambda x: x.t().contiguous().t()):
        assert_equal(DraftHead(change(weight), change(bias).float())(change(states)), expected)
    trained = torch.nn.Parameter(weight)
    with torch.inference_mode():
        head = DraftHead(trained, bias, scale=np.float32(1))
    head.refresh()
    assert_equal(head(states.float().requires_grad_()), expected)


@pytest.mark.parametrize("keep", [1, 256])
def test_equal_logits_give_the_lowest_ids(device, keep):
    states = torch.randn(2, 16) * torch.tensor([[0], [1]])
    lists = DraftHead(torch.ones(70000, 16))(states, keep)
    assert lists.ids.tolist() == [list(range(keep))] * 2


def test_impossible_tokens_crowd_out_no_others(device):
    weight, bias, states = made_up_head(4000, 128, 40)
    bias[::2], weight[1::4] = -INF, NAN
    true = logits_of(weight, bias, states).nan_to_num(-INF, INF, -INF)
    lists = DraftHead(weight, bias)(states)
    check(lists, true)
    assert recall(lists, true) == 1
    bias[20:] = -INF
    check(DraftHead(weight, bias)(states), true.index_fill(1, torch.arange(20, 4000), -INF))


@pytest.mark.parametrize("factor", [1e-12, 1e12])
def test_the_size_of_the_numbers_does_not_matter(device, factor):
    weight, _, states = made_up_head(3000, 256, 50)
    true = logits_of(weight, None, states)
    assert recall(DraftHead(weight * factor)(states / factor), true) >= 0.98


def test_refresh_follows_the_weight(device):
    weight, bias, states = made_up_head(3000, 128, 50)
    head = DraftHead(weight, bias)
    weight.copy_(weight.flip(0)), bias.neg_()
    true = logits_of(weight, bias, states)
    check(head(states), true)
    assert recall(head(states), true) < 0.5
    head.refresh()
    assert_equal(head(states), DraftHead(weight, bias)(states))
    weight.data = weight[:100]
    with pytest.raises(ValueError, match="changed its shape"):
        head(states)


def test_the_copy_is_an_eighth_and_making_it_takes_little_more(device):
    weight = torch.randn(16384, 2048, dtype=torch.bfloat16)
    with torch.profiler.profile(profile_memory=True) as profile:
        head = DraftHead(weight)
    used = (max(e.self_cpu_memory_usage, e.self_device_memory_usage) for e in profile.events())
    assert weight.nbytes / 8 <= max(used) <= head.nbytes < weight.nbytes / 7


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weight": torch.ones(4)}, r"weight must have shape \[V, K\]"),
        ({"weight": torch.ones(0, 4)}, "weight must have from 1 to"),
        ({"weight": torch.ones(1, 24577)}, "hidden size K from 1 to 24576"),
        ({"weight": torch.ones(3, 4).to(torch.float8_e4m3fn)}, "weight must be float32, float16"),
        ({"bias": torch.ones(4)}, r"bias must have shape \[3\]"),
        ({"scale": -1}, "scale must be positive"),
        ({"softcap": NAN}, "softcap must be positive"),
        ({"hidden_states": torch.ones(2, 3)}, r"hidden_states must have shape \[\.\.\., 4\]"),
        ({"hidden_states": torch.ones(4).double()}, "hidden_states must be float32"),
        ({"keep": 0}, "keep must be from 1 to 256"),
    ],
)
def test_bad_arguments(arguments, message):
    made = {"weight": torch.ones(3, 4), "hidden_states": torch.ones(4), "keep": 1} | arguments
    states, keep = made.pop("hidden_states"), made.pop("keep")
    with pytest.raises((TypeError, ValueError), match=message):
        DraftHead(**made)(states, keep)


def test_torch_compile_traces_a_draft(device):
    weight, bias, states = made_up_head(500, 64, 9)
    head, sampling = DraftHead(weight, bias, scale=0.5), Sampling(0.8, seed=1, offset=0)

    def draft(own):
        return propose(head(own), 0, sampling=sampling)[0]

    compiled = torch.compile(draft, fullgraph=True, backend="aot_eager", dynamic=True)
    for rows in (9, 4):
        assert_equal(compiled(states[:rows]), draft(states[:rows]))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(24))
def test_the_gpu_gives_the_cpus_bits_under_any_schedule(seed):
    rng = np.random.default_rng(seed)
    size, width = (int(np.exp(rng.uniform(0, np.log(most)))) for most in (60000, 3000))
    size, width = [(size, width), (size + 3000, 8 * width % 2048 + 8), (300, 24576 - seed)][
        seed % 3
    ]
    rows, keep = int(rng.choice([1, 9, 20, 50, 90, 128, 200])), int(rng.choice([1, 64, 65, 256]))
    weight, bias, states = made_up_head(size, width, rows, DTYPES[rng.integers(3)])
    weight[: size // 9] *= 1 + seed % 4  # The best tokens then crowd into a few tiles.
    states[1::7], states[2::11, 0], bias[::5] = 0, NAN, -INF
    on_cpu, head = (DraftHead(weight.to(d), bias.to(d), scale=0.7) for d in ("cpu", "cuda"))
    if size < 2 * width:  # The directions of so few rows depend on how their sums are rounded.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(heads, "statistics_of", lambda *_: on_cpu._copy["statistics"][:, :width])
            head.refresh()
    expected = on_cpu(states, keep)
    for shape in SCHEDULES:
        with schedule(*shape):
            assert_equal(head(states.cuda(), keep, enable_pdl=seed % 2), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 32, 128])
def test_a_large_head_in_a_graph(cuda, rows):
    """Its calls follow each other with dependent launch, and a refresh keeps the graph valid."""
    weight, _, states = made_up_head(128256, 1024, 3 * rows, torch.bfloat16)
    head = DraftHead(weight)
    head(states)
    graph, results = capture(lambda: [head(own, enable_pdl=True) for own in states.chunk(3)])
    for _ in range(3):
        weight.copy_(weight.roll(5, 0)), states.copy_(states.roll(1, 1)), head.refresh()
        graph.replay()
        torch.cuda.set_sync_debug_mode("error")
        try:
            lists = head(states)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert_equal([torch.cat(parts) for parts in zip(*results, strict=True)], lists)
        check(lists, logits_of(weight, None, states))
