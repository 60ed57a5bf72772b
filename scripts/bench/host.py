"""What an eager call costs the host."""

import statistics
import time
from collections.abc import Callable

import torch

import specdec_jit

from . import harness as h


def _host_us(call: Callable[[], object]) -> float:
    """The median over runs that are short enough never to fill the GPU's queue."""
    times = []
    for _ in range(10):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(200):
            call()
        times.append((time.perf_counter() - start) * 1e6 / 200)
    return statistics.median(times[1:])


def rows() -> h.Rows:
    logits = torch.randn(4, 5, 1024, device=h.DEVICE).bfloat16()
    last, tokens = logits[:, 0].contiguous(), logits.argmax(-1)
    drafts, parents = tokens[:, :4], torch.arange(-1, 4, device=h.DEVICE)
    t, seed = h.full(4, h.TEMPERATURE), h.full(4, 1, torch.int64)
    out = specdec_jit.verify_chain(logits, drafts)
    sampling = specdec_jit.Sampling(t, seed + 19, t, t / 8, seed, seed, convention="vllm")
    calls: dict[str, Callable[[], object]] = {
        "softmax": lambda: specdec_jit.softmax(last, t),
        "verify_chain": lambda: specdec_jit.verify_chain(
            logits, drafts, temperature=t, seed=seed, offset=seed
        ),
        "verify_chain with out": lambda: specdec_jit.verify_chain(
            logits, drafts, temperature=t, seed=seed, offset=seed, out=out
        ),
        "verify_chain with out, Sampling": lambda: specdec_jit.verify_chain(
            logits, drafts, sampling=sampling, out=out
        ),
        "verify_chain with no seed": lambda: specdec_jit.verify_chain(
            logits, drafts, temperature=t
        ),
        "verify_tree": lambda: specdec_jit.verify_tree(
            logits, tokens, parents, temperature=t, seed=seed, offset=seed
        ),
        "verify_tree with no seed": lambda: specdec_jit.verify_tree(
            logits, tokens, parents, temperature=t
        ),
    }
    for name, call in calls.items():
        yield name, {"us": {"ours": _host_us(call)}}
    try:
        peer = h.tokenspeed("thirdparty.cuda.flashinfer_softmax").softmax
    except ImportError:
        return
    yield "TokenSpeed's softmax", {"us": {"tokenspeed": _host_us(lambda: peer(last, t))}}
