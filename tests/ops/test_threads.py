"""The CPU backend spreads a batch over torch's threads, and no result depends on their number."""

import os
import threading

import pytest
import torch

from call_kinds import KINDS, mixed_batch, verify
from helpers import fields
from specdec_jit import draw_children, sample, softmax


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_results_do_not_depend_on_the_number_of_threads(set_threads):
    cases = [mixed_batch(9, 20011, torch.half, kind) | {"logprobs": True} for kind in KINDS[::3]]
    logits = cases[0]["target_logits"]

    def results(threads):
        set_threads(threads)
        others = (
            softmax(logits, 0.7),
            draw_children(logits, torch.arange(5), 2, seed=1, drafting=None, offset=0),
        )
        return [fields(verify(case)) for case in cases], [other.tolist() for other in others]

    assert results(1) == results(2) == results(5)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_call_uses_torchs_number_of_threads(set_threads, threads):
    def tasks():
        return {*os.listdir("/proc/self/task")}

    def watch():
        while not done.is_set():
            counts.append(len(tasks() - others - {str(threading.get_native_id())}))

    set_threads(threads)
    logits, counts, done = torch.randn(1, 1 << 18).expand(200, -1), [], threading.Event()
    sample(logits[:1], seed=1, offset=0)
    others, watcher = tasks(), threading.Thread(target=watch)
    watcher.start()
    sample(logits, seed=1, offset=0)
    done.set()
    watcher.join()
    assert max(counts) == threads - 1
