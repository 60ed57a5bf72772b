"""The kernels of one tensor-parallel rank, on one GPU, and a projection of its communication."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import Any
from unittest import mock

import torch

import specdec_jit
from specdec_jit._sharded import shard

from . import chains
from . import harness as h
from .chain_pipelines import Chains, Shape

RANKS, DRAFTS, VOCABULARY = 8, 3, 151936
# The projection's assumptions: each collective's latency, and what NVLink carries out of one GPU.
LATENCY_US, BYTES_PER_US = 10, 300e3


@contextmanager
def as_first_rank(ranks: int, arriving: list[torch.Tensor]) -> Iterator[list[int]]:
    """Stand in for torch.distributed, and yield the bytes that each collective brings this rank.

    A collective launches nothing. It delivers the first of `arriving` if that has its size.
    No other rank gets or sends more.
    """
    sent: list[int] = []
    zeros: dict[int, torch.Tensor] = {}

    def deliver(out: Any, *_: Any) -> None:
        sent.append(out.nbytes * (ranks - 1) // ranks)
        if out.nbytes not in zeros:
            zeros[out.nbytes] = out.new_zeros(out.nbytes, dtype=torch.uint8)
        source = next((x for x in arriving[:1] if x.nbytes == out.nbytes), zeros[out.nbytes])
        out.set_(source.view(out.dtype).view(out.shape))

    collectives = mock.Mock(
        ProcessGroup=torch.distributed.ProcessGroup,
        get_rank=lambda _: 0,
        get_world_size=lambda _: ranks,
        all_to_all_single=deliver,
        all_gather_single=deliver,
    )
    with mock.patch.multiple(shard, dist=collectives, widths_of_ranks=lambda _, own: [own] * ranks):
        yield sent


def _measure(batch: int, mode: str) -> tuple[tuple[float, list[int]], ...]:
    """Return the microseconds and the bytes of each collective, for us and for an all-gather."""
    shape, own = Shape(batch, DRAFTS, VOCABULARY), chains.MODES[mode]
    settings: Any = {"temperature": own.temperature, "top_k": own.top_k, "top_p": own.top_p}
    settings["offset"] = 0
    inputs = chains.inputs_for(shape, own, chains.DRAFTERS["good"])
    sliced = [x.target.unflatten(2, (RANKS, -1)).movedim(2, 0).contiguous() for x in inputs]
    shares = [slices[:, : -(-batch // RANKS)].contiguous() for slices in sliced]
    arriving: list[torch.Tensor] = []

    def ours(x: Chains, slices: torch.Tensor, share: torch.Tensor) -> torch.Tensor:
        arriving[:], sent[:] = [share], []
        verify = specdec_jit.distributed.verify_chain
        return verify(slices[0], x.tokens, seed=x.seed, **settings).num_accepted

    def gathered(x: Chains, slices: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        whole = slices.movedim(0, 2).flatten(2)
        return specdec_jit.verify_chain(whole, x.tokens, seed=x.seed, **settings).num_accepted

    h.rest()
    with as_first_rank(RANKS, arriving) as sent:
        our_us, their_us = (
            h.time_us([partial(run, *each) for each in zip(inputs, sliced, shares, strict=True)])[0]
            for run in (ours, gathered)
        )
    return (our_us, sent), (their_us, [sliced[0][1:].nbytes])


def rows() -> h.Rows:
    for mode, batch in product(("greedy", "top-k+p"), (1, 8, 32, 128)):
        row: h.Row = {"us": {}, "bytes": {}, "projected": {}}
        for name, (us, sent) in zip(("ours", "all-gather"), _measure(batch, mode), strict=True):
            row["us"][name], row["bytes"][name] = us, sum(sent)
            row["projected"][name] = us + LATENCY_US * len(sent) + sum(sent) / BYTES_PER_US
        yield f"{mode} B={batch}", row
