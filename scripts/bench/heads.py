"""From a drafter's hidden states to one greedy draft for each request, beside whole heads."""

from functools import partial
from itertools import product
from typing import NamedTuple

import torch

import specdec_jit

from . import harness as h

SHAPES = (128256, 4096), (248320, 2560), (248320, 2048), (151936, 1024), (32000, 4096)


class Head(NamedTuple):
    weight: torch.Tensor
    fp8: torch.Tensor
    ours: specdec_jit.DraftHead


def case(size: int, width: int, batch: int) -> h.Case:
    """All the inputs hold one weight, so that a draft's quality is whether it is the argmax."""
    weight = torch.randn(size, width, device=h.DEVICE, dtype=torch.bfloat16) / width**0.5
    states = torch.randn(batch, width, device=h.DEVICE, dtype=torch.bfloat16)
    rounded, ones = (
        states.to(torch.float8_e4m3fn),
        (h.full(batch, 1)[:, None], h.full(size, 1)[None]),
    )
    greedy, best = specdec_jit.Sampling(0), (states.float() @ weight.float().T).argmax(-1)

    def make() -> Head:
        own = weight.clone()
        return Head(own, (own * 16).to(torch.float8_e4m3fn), specdec_jit.DraftHead(own))

    def argmax(logits: torch.Tensor) -> torch.Tensor:
        return specdec_jit.sample(logits, sampling=greedy, enable_pdl=True)

    def ours(head: Head) -> torch.Tensor:
        lists = head.ours(states, enable_pdl=True)
        return specdec_jit.propose(lists, sampling=greedy, enable_pdl=True)[0]

    def share_of_argmaxes(_: str, results: list[torch.Tensor]) -> tuple[str, float]:
        return "mean", (torch.stack(results) == best).float().mean().item()

    runners: dict[str, h.Runner] = {
        "ours": ours,
        "bfloat16": lambda head: argmax(states @ head.weight.T),
        "fp8": lambda head: argmax(
            torch._scaled_mm(rounded, head.fp8.T, *ones, out_dtype=weight.dtype)
        ),
    }
    copy_bytes = size * width // 4
    return h.Case(h.rotation(make, copy_bytes), runners, lambda _: copy_bytes, share_of_argmaxes)


def cases() -> h.Cases:
    for (size, width), batch in product(SHAPES, (1, 32, 128)):
        yield f"head {size}x{width} B={batch}", partial(case, size, width, batch)
