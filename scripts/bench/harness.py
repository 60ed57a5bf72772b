"""What all benchmark cases share: the inputs, the timer and the way to the peers."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, TypeVar

import torch

import specdec_jit

TEMPERATURE = 0.8
VOCABULARY = 128256
DEVICE = "cuda"
ROTATED_BYTES = 256 << 20  # several times the L2 cache

Runner = Callable[[Any], torch.Tensor]
Inputs = TypeVar("Inputs")


@dataclass
class Case:
    inputs: Sequence[Any]
    runners: dict[str, Runner]
    needed_bytes: Callable[[torch.Tensor], float] | None
    """What no implementation can avoid moving, given a runner's results."""
    quality: Callable[[str, list[torch.Tensor]], tuple[str, float]]
    """A named figure that shows whether a runner did the same job, given its results."""
    read_only: Sequence[torch.Tensor] = ()
    """Inputs that no runner may write, as the later ones would then be given another job."""


Cases = Iterator[tuple[str, Callable[[], Case]]]
Row = dict[str, Any]  # What was measured of a case. Under "us" it has each runner's time.
Rows = Iterator[tuple[str, Row]]


def time_us(
    calls: list[Callable[[], torch.Tensor]], replays: int = 10, least_calls: int = 8
) -> tuple[float, list[torch.Tensor]]:
    """Return the median time per call over replays of one CUDA graph, and the calls' results.

    Those are all held, so that outputs rotate too.
    """
    with specdec_jit.warm_up():
        for call in calls[:2]:
            call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        held = [call() for call in calls * max(1, least_calls // len(calls))]
    times = []
    for _ in range(2 + replays):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / len(held))
    return statistics.median(times[2:]), held


def rest() -> None:
    """Whatever runs right after inputs were made is up to a tenth slower."""
    torch.cuda.synchronize()
    time.sleep(0.08)


def rotation(make: Callable[[], Inputs], bytes_each: int) -> list[Inputs]:
    return [make() for _ in range(max(2, min(128, -(-ROTATED_BYTES // bytes_each))))]


def model_like_logits(rows: int, vocabulary: int) -> torch.Tensor:
    """A wide normal tail under a head of 64 tokens whose steepness varies by row."""
    logits = torch.randn(rows, vocabulary, device=DEVICE) * 2
    rank = torch.arange(1, 65, device=DEVICE).log()
    head = 18 - rank * (0.7 + 2.3 * torch.rand(rows, 1, device=DEVICE))
    return logits.scatter_(1, torch.randint(vocabulary, (rows, 64), device=DEVICE), head)


def tokens_per_step(name: str, results: list[torch.Tensor]) -> tuple[str, float]:
    """Runners return the accepted drafts, except two, which count the last token too."""
    return "tokens", torch.cat(results).float().mean().item() + (
        name not in ("vllm", "tokenspeed tree")
    )


def full(count: int, value: float, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.full((count,), value, dtype=dtype, device=DEVICE)


def ints(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.int32, device=DEVICE)


def sglang(name: str) -> Any:
    return import_module(f"sglang.kernels.ops.{name}")


def tokenspeed(name: str) -> Any:
    return import_module(f"tokenspeed_kernel.{name}")


def vllm(name: str) -> Any:
    return import_module(f"vllm.v1.{name}")


def flashinfer(name: str = "sampling") -> Any:
    return import_module(f"flashinfer.{name}")
