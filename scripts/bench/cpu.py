"""The CPU backend beside torch, on the same threads."""

import os
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

import specdec_jit

from .harness import Rows

ROWS, VOCABULARY, TOP_K = 12, 151936, 50


def _microseconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(60):
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1e6)
    return statistics.median(times[20:])  # by then, torch's threads have stopped spinning


def _torch_top_k(logits: torch.Tensor) -> torch.Tensor:
    best = logits.topk(TOP_K)
    return best.indices.gather(1, best.values.float().softmax(-1).multinomial(1))


def rows() -> Rows:
    for threads in sorted({1, len(os.sched_getaffinity(0))}):
        torch.set_num_threads(threads)
        for dtype in ("float32", "bfloat16", "float16"):
            logits = (torch.randn(ROWS, VOCABULARY) * 2).to(getattr(torch, dtype))
            pairs: dict[str, tuple[Callable[..., object], Callable[..., object]]] = {
                "softmax": (
                    specdec_jit.softmax,
                    partial(torch.softmax, dim=-1, dtype=torch.float32),
                ),
                "top-k": (partial(specdec_jit.sample, top_k=TOP_K), _torch_top_k),
            }
            for name, calls in pairs.items():
                ours, torchs = (_microseconds(partial(call, logits)) for call in calls)
                yield f"{name} threads={threads} {dtype}", {"us": {"ours": ours, "torch": torchs}}
