"""Streams, threads, graphs, dependent launches and memory."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch

import native
from helpers import (
    NAN,
    capture,
    chains,
    each_tensor,
    mixed_filters,
    random_parents,
    run_python,
    trees,
)
from peer_inputs import vllm_batch
from specdec_jit import sample, softmax, verify_chain, verify_tree
from specdec_jit._launch import libraries
from specdec_jit.compat import flashinfer, tokenspeed, vllm

pytestmark = pytest.mark.gpu


def step(arguments):
    return verify_chain(**arguments).tokens, softmax(arguments["target_logits"][:, 0])


def same(first, second):
    return all(map(torch.equal, first, second))


@pytest.mark.parametrize("batch", [2, 128])
@pytest.mark.parametrize("how", ["streams", "threads", "graphs"])
def test_work_on_two_streams_does_not_mix(cuda, batch, how):
    inputs = [chains(batch, 3, 131072, torch.bfloat16) for _ in range(2)]
    expected = [step(each) for each in inputs]
    graphs = [capture(lambda each=each: step(each)) for each in inputs]
    streams, faults = [torch.cuda.Stream() for _ in inputs], torch.zeros(2, dtype=torch.int64)
    torch.cuda.synchronize()

    def once(which):
        with torch.cuda.stream(streams[which]):
            if how == "graphs":
                graphs[which][0].replay()
            results = graphs[which][1] if how == "graphs" else step(inputs[which])
            for got, wanted in zip(results, expected[which], strict=True):
                faults[which] += (got != wanted).sum()

    if how == "threads":
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda which: [once(which) for _ in range(200)], range(2)))
    else:
        for turn in range(400):
            once(turn % 2)
    torch.cuda.synchronize()
    assert faults.tolist() == [0, 0]


def test_a_graph_outlives_larger_calls_and_other_graphs(cuda):
    small = chains(2, 4, 50000)
    expected = step(small)
    graph, results = capture(lambda: step(small))
    step(chains(512, 4, 50000))
    others = [capture(lambda: step(small)) for _ in range(20)]
    del others
    fresh = [torch.full((1 << 18,), 3) for _ in range(64)]
    graph.replay()
    assert same(results, expected)
    assert all((tensor == 3).all() for tensor in fresh)


def test_one_graph_serves_any_mix_of_settings(cuda):
    off = {"top_k": torch.zeros(30).long(), "top_p": torch.ones(30), "min_p": torch.zeros(30)}
    held = chains(30, 3, 9000) | off | {"temperature": torch.zeros(30)}
    later = chains(30, 3, 9000) | mixed_filters(30)
    graph, results = capture(lambda: step(held))
    for name, tensor in later.items():
        held[name].copy_(tensor)
    graph.replay()
    assert same(results, step(later))


@pytest.mark.parametrize("seeded", [False, True])
def test_replays_draw_afresh_and_can_be_repeated(cuda, seeded):
    logits, tokens, offset = torch.zeros(1, 2, 1000), torch.zeros(1, 1).int(), torch.zeros(1).long()
    randomness = {"seed": 3, "offset": offset} if seeded else {}
    graph, result = capture(lambda: verify_chain(logits, tokens, **randomness))

    def replays():
        torch.manual_seed(1)
        drawn = []
        for position in range(100):
            offset.fill_(position)
            graph.replay()
            drawn.append(result.tokens[0, 0].item())
        return drawn

    assert len(set(replays())) > 85
    assert replays() == replays()


def test_the_first_call_ever_can_be_captured(cuda):
    code = """
import torch, specdec_jit as s
x = torch.eye(8, 50000, device="cuda")[None, 5:8] * 99
tokens, graph = torch.tensor([[5, 6]], device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    result, probabilities = s.verify_chain(x, tokens), s.softmax(x)
graph.replay()
print(result.tokens.tolist(), probabilities.argmax(-1).tolist())
"""
    assert run_python("-c", code).stdout == "[[5, 6, 7]] [[5, 6, 7]]\n"


def test_no_call_waits_for_the_gpu_or_allocates_much(cuda):
    batches = [
        chains(batch, 4, 60000, dtype) for batch, dtype in ((1, torch.half), (70, torch.float))
    ]
    for dtype in (torch.half, torch.float):
        verify_chain(**chains(2, 2, 8, dtype))
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda._sleep(2 * 10**9)
    busy = torch.cuda.current_stream().record_event()
    for arguments in batches:
        verify_chain(**arguments)
    assert not busy.query()
    assert torch.cuda.max_memory_allocated() - before < 16384


def test_inputs_written_on_a_side_stream(cuda):
    logits = torch.zeros(1, 9000)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        logits[:, 7:8].fill_(1)
        assert sample(logits, temperature=0).item() == 7


def test_tensors_on_a_device_that_is_not_current(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    arguments = chains(2, 3, 9000)
    moved = each_tensor(arguments, lambda x: x.to("cuda:1"))
    assert same([x.to(cuda) for x in step(moved)], step(arguments))
    assert torch.cuda.current_device() == 0
    with pytest.raises(ValueError, match="seed is on cuda:0, but target_logits is on cuda:1"):
        verify_chain(**moved | {"seed": arguments["seed"]})


@pytest.mark.parametrize("graphed", [False, True])
@pytest.mark.parametrize("op", ["softmax", "verify"])
@pytest.mark.parametrize("batch", [2, 80])
def test_a_dependent_launch_waits_for_its_inputs(cuda, graphed, op, batch):
    size = 8192
    real = torch.cat([torch.rand(batch * 8) + 0.5, torch.randn(batch * 2 * size)])
    late, tokens = torch.empty_like(real), torch.zeros(batch, 1).int()
    writer = native.library("late_writer.cu", libraries.target_of(cuda))

    def use(memory, pdl):
        temperature, logits = memory[:batch], memory[batch * 8 :].view(batch, 2, size)
        if op == "softmax":
            return softmax(logits, temperature, pdl)
        return verify_chain(
            logits, tokens, temperature=temperature, seed=1, offset=0, enable_pdl=pdl
        ).tokens

    def race():
        late.fill_(NAN)
        words = late.data_ptr(), real.data_ptr(), len(real), torch.cuda.current_stream().cuda_stream
        assert writer.copy_late(*map(ctypes.c_int64, words)) == 0
        return use(late, True)

    expected, result = use(real, False), race()
    if graphed:
        graph, result = capture(race)
        graph.replay()
    assert torch.equal(result, expected)


def is_ever_read_early(call):
    """Whether a dependent kernel that does not wait can see an unfinished output."""
    reader = native.library("early_reader.cu", libraries.target_of(torch.device("cuda")))
    wanted = call().flatten()[:1024].clone()
    seen, stream = torch.empty_like(wanted), torch.cuda.current_stream().cuda_stream
    for _ in range(40):
        call().fill_(-1)  # the next call gets this memory again
        torch.cuda._sleep(10**7)  # so that both launches are queued when the first one starts
        output = call()
        words = seen.data_ptr(), output.data_ptr(), seen.nbytes // 4, stream
        assert reader.copy_early(*map(ctypes.c_int64, words)) == 0
        if not torch.equal(seen, wanted):
            return True
        del output
    return False


def test_only_enable_pdl_releases_the_next_kernel_early(cuda):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("dependent launch needs sm_90")
    made = chains(4, 3, 128256, torch.bfloat16)
    logits, tokens, draft = (made[k] for k in ("target_logits", "draft_tokens", "draft_logits"))
    rows, p, q = logits[:, 0], softmax(logits), softmax(draft)
    ragged = vllm_batch(logits, tokens, draft)
    waiting = [
        lambda: softmax(rows),
        lambda: verify_chain(**made).tokens,
        lambda: tokenspeed.softmax(rows, enable_pdl=True),
        lambda: flashinfer.softmax(rows, enable_pdl=True),
        lambda: flashinfer.sampling_from_logits(rows, seed=1, offset=0),
        lambda: flashinfer.chain_speculative_sampling(q, tokens, p, seed=1, offset=0)[0],
        lambda: vllm.rejection_sample(**ragged)[0],
    ]
    assert [is_ever_read_early(call) for call in waiting] == [False] * len(waiting)
    assert is_ever_read_early(lambda: verify_chain(**made, enable_pdl=True).tokens)


def test_a_million_replays_on_four_streams(cuda, alone):
    period, warm_up, replays = 16, 8000, 250_000
    calls = [
        partial(verify_chain, **chains(2, 4, 128256, torch.bfloat16, sampled=False)),
        partial(verify_chain, **chains(3, 3, 50257, torch.half), rule="block"),
        partial(verify_chain, **chains(5, 2, 32000), **mixed_filters(5)),
        partial(verify_tree, **trees(2, random_parents(9), 70000, torch.bfloat16), top_p=0.8),
    ]
    # Successive steps differ, so a message left over from the one before would show in the sums.
    runs = []
    for call in calls:
        wanted = torch.stack([call(offset=n).tokens for n in range(period)])
        assert len(wanted.unique(dim=0)) > 4
        sums, turn = torch.zeros_like(wanted), torch.zeros(1, dtype=torch.int64)

        def step(call=call, sums=sums, turn=turn):
            sums.index_add_(0, turn, call(offset=turn[0], enable_pdl=True).tokens[None])
            turn.add_(1).bitwise_and_(period - 1)

        runs.append((capture(step)[0], torch.cuda.Stream(), sums, wanted, turn))

    def replay(run, count):
        with torch.cuda.stream(run[1]):
            for _ in range(count):
                run[0].replay()

    def memory_after(count):
        torch.cuda.synchronize()
        list(pool.map(partial(replay, count=count), runs))
        torch.cuda.synchronize()
        resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
        return torch.cuda.mem_get_info()[0], resident_pages * os.sysconf("SC_PAGESIZE")

    with ThreadPoolExecutor(len(runs)) as pool:
        free, resident = memory_after(warm_up)
        later_free, later_resident = memory_after(replays)
    for _, _, sums, wanted, _ in runs:
        assert torch.equal(sums, wanted * ((warm_up + replays) // period))
    assert later_free >= free and later_resident - resident < 1 << 20
