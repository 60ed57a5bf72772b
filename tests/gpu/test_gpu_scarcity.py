"""Calls that cannot have all the processors, memory or mailboxes that they would like."""

import contextlib
import itertools
import time
from functools import partial

import pytest
import torch

import driver
from helpers import capture, chains, fields, mixed_filters, run_python, schedule
from specdec_jit import draw_children, softmax, verify_chain

pytestmark = pytest.mark.gpu

MAILBOXES, RUN_COUNTERS = 4096, 8192  # as in ops/verify/plan.h


def small_step():
    """A call with several teams that allocates nothing, its result, and what that should hold."""
    arguments = chains(2, 3, 50000, torch.bfloat16)
    out = verify_chain(**arguments)
    wanted = fields(out)
    out.tokens.fill_(-7)
    torch.cuda.synchronize()
    return partial(verify_chain, **arguments, out=out), out, wanted


@pytest.mark.parametrize("processors", [8, 16, 32])
def test_a_stream_that_is_limited_to_part_of_the_gpu(cuda, processors):
    wide, deep = chains(2, 3, 151936, torch.bfloat16), chains(1, 1023, 20000, torch.half)
    logits, filters = wide["target_logits"], mixed_filters(2)
    node = torch.arange(4)

    def calls():
        return [
            softmax(logits[:, 0]),
            softmax(logits[0, :1, :100000].float(), enable_pdl=True),
            verify_chain(**wide).tokens,
            verify_chain(**wide, **filters).tokens,
            verify_chain(**deep, rule="block").tokens,
            draw_children(
                logits, node, 3, drafting="without_replacement", seed=1, offset=0, temperature=1.0
            ),
        ]

    wanted, stream = calls(), driver.limited_stream(processors)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        eager = calls()
        graph, replayed = capture(calls, stream)
        graph.replay()
    stream.synchronize()
    for got in (eager, replayed, calls()):
        assert list(map(torch.equal, got, wanted)) == [True] * len(wanted)


def test_new_streams_need_no_memory(cuda, alone):
    step, out, wanted = small_step()
    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context(driver.new_stream()) for _ in range(30)]
        stack.callback(torch.cuda.empty_cache)
        held = []
        for size in (1 << 30, 1 << 25, 1 << 20):
            with contextlib.suppress(torch.OutOfMemoryError):
                while True:
                    held.append(torch.empty(size, dtype=torch.uint8))
        held.clear()
        assert torch.cuda.mem_get_info()[0] < 64 << 20
        for stream in streams:
            with torch.cuda.stream(stream):
                step()
            stream.synchronize()
            assert fields(out) == wanted
            out.tokens.fill_(-7)
            torch.cuda.synchronize()


def test_streams_leave_no_memory_behind(cuda, alone):
    step, out, wanted = small_step()

    def free_after(count):
        for _ in range(count):
            with driver.new_stream() as stream, torch.cuda.stream(stream):
                step()
                stream.synchronize()
        return torch.cuda.mem_get_info()[0]

    assert free_after(50) <= free_after(1000)
    assert fields(out) == wanted


def test_a_new_stream_does_not_wait_for_the_others(cuda):
    code = """
import torch, specdec_jit as s
logits, tokens = torch.randn(1, 4, 50000, device="cuda"), torch.zeros(1, 3, device="cuda").int()
out = s.verify_chain(logits, tokens, seed=1, offset=0)
streams = [torch.cuda.Stream() for _ in range(30)]
torch.cuda._sleep(4 * 10**9)
busy = torch.cuda.current_stream().record_event()
for stream in streams:
    with torch.cuda.stream(stream):
        s.verify_chain(logits, tokens, seed=1, offset=0, out=out)
print(busy.query())
torch.cuda.synchronize()
"""
    assert run_python("-c", code, CUDA_DEVICE_MAX_CONNECTIONS=1).stdout == "False\n"


def test_graphs_do_without_counters_and_give_them_back(cuda):
    step, out, wanted = small_step()

    def replay_many():
        with schedule(blocks=4):
            graph, _ = capture(lambda: [step() for _ in range(RUN_COUNTERS)])
        out.tokens.fill_(-7)
        graph.replay()
        assert fields(out) == wanted
        return driver.grids(graph)

    grids = replay_many()
    one_team, whole_crew = sorted(set(grids))
    assert whole_crew == 4 * one_team
    time.sleep(2)  # CUDA gives the counters back from a thread of its own
    assert replay_many().count(whole_crew) >= grids.count(whole_crew) > RUN_COUNTERS // 2


def steps_that_differ(batch):
    """A captured step that moves on to new random numbers, and the tokens of its 16 turns."""
    call = partial(verify_chain, **chains(batch, 4, 3000, sampled=False))
    wanted = torch.stack([call(offset=n).tokens for n in range(16)])
    assert len(wanted.unique(dim=0)) > 4
    seen, turn = torch.zeros_like(wanted), torch.zeros(1, dtype=torch.int64)

    def step():
        seen.index_copy_(0, turn, call(offset=turn[0]).tokens[None])
        turn.add_(1)

    return capture(step)[0], seen, wanted, (call, turn)


@pytest.mark.parametrize("polls", [0, 1])
def test_a_clone_takes_no_message_from_an_earlier_run(cuda, polls):
    """With one poll, teams give up, and the others' messages are left unread."""
    with schedule(teams=5, polls=polls):
        graph, seen, wanted, _inputs = steps_that_differ(8)
    for replay in itertools.islice(itertools.cycle([graph.replay, driver.clone(graph)]), 16):
        replay()
    assert torch.equal(seen, wanted)


def test_launches_that_share_all_mailboxes_take_no_message_from_each_other(cuda):
    with schedule(teams=5):
        runs = [(*steps_that_differ(MAILBOXES // 4), torch.cuda.Stream()) for _ in range(3)]
    torch.cuda.synchronize()
    for _, (graph, *_, stream) in itertools.product(range(16), runs):
        with torch.cuda.stream(stream):
            graph.replay()
    torch.cuda.synchronize()
    assert [torch.equal(seen, wanted) for _, seen, wanted, *_ in runs] == [True] * 3
