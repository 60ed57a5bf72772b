"""Requests that could stall their batch, each beside an ordinary call with the same top-p."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch

import specdec_jit

from . import chains
from . import harness as h
from .chain_pipelines import Chains, Mode, Pipelines, Shape

SHAPE, MODE = Shape(32, 3, 151936), Mode(top_p=0.9)
Settings = Callable[[Shape], dict[str, Any]]
Rows = Callable[[torch.Tensor], torch.Tensor]


def _ids(shape: Shape, count: int) -> torch.Tensor:
    """Distinct ones for each request, in no order."""
    return torch.rand(shape.batch, shape.vocabulary, device=h.DEVICE).topk(count).indices.int()


def _biases(count: int, shape: Shape) -> dict[str, Any]:
    ids = _ids(shape, count)
    return {"bias_ids": ids, "bias_values": torch.randn(ids.shape, device=h.DEVICE)}


def _banned_range(shape: Shape) -> dict[str, Any]:
    ids = torch.arange(5000, 5000 + 4096, device=h.DEVICE)
    return {"bias_ids": ids, "bias_values": h.full(len(ids), -100.0)}


def _stops(shape: Shape) -> dict[str, Any]:
    return {"stop_tokens": _ids(shape, 1024), "min_tokens": h.full(shape.batch, 9, torch.int32)}


def _top_k(count: int, shape: Shape) -> dict[str, Any]:
    return {"top_k": h.full(shape.batch, count, torch.int32), "convention": "vllm"}


def _long_history(shape: Shape) -> dict[str, Any]:
    history = specdec_jit.TokenHistory(shape.batch, shape.vocabulary, h.DEVICE)
    for slot, text in enumerate(_ids(shape, shape.vocabulary * 9 // 10)):
        history.start(slot, *text.chunk(2))
    return {"history": history, "repetition_penalty": h.full(shape.batch, 1.1)}


def _masked(rows: torch.Tensor) -> torch.Tensor:
    """As a grammar that allows ten tokens leaves them, in engines that avoid -inf."""
    return rows.masked_fill(rows < rows.topk(10).values[..., -1:], torch.finfo(rows.dtype).min)


CORNERS: dict[str, tuple[Settings, Rows]] = {
    **{f"{n} biases": (partial(_biases, n), torch.clone) for n in (16, 300, 4096)},
    "4096 adjacent biases": (_banned_range, torch.clone),
    "1024 stops": (_stops, torch.clone),
    "many ties": (partial(_top_k, 50), torch.round),
    "flat ties": (partial(_top_k, 50), lambda rows: torch.randn_like(rows).round()),
    "four values": (partial(_top_k, 50), lambda rows: torch.randint_like(rows, 4)),
    "all tied": (partial(_top_k, 50), torch.zeros_like),
    "top-k 100000": (partial(_top_k, 100_000), torch.clone),
    "long history": (_long_history, torch.clone),
    "masked": (lambda _: {}, _masked),
}


def case(op: str, corner: str, shape: Shape = SHAPE) -> h.Case:
    pipelines, (settings_for, change) = Pipelines(shape, MODE), CORNERS[corner]
    settings = settings_for(shape)

    def make() -> tuple[Chains, torch.Tensor]:
        made = chains.make(shape, MODE, chains.DRAFTERS["good"])
        return made, change(made.target)

    def call(c: Chains, rows: torch.Tensor, **more: Any) -> torch.Tensor:
        sampling = specdec_jit.Sampling(**pipelines.settings(c) | more)
        if op == "propose":
            return specdec_jit.propose(rows[:, 0], 0, sampling=sampling, enable_pdl=True)[0]
        options: dict[str, Any] = {"logprobs": specdec_jit.Logprobs(20)} if op == "top 20" else {}
        return specdec_jit.verify_chain(
            rows, c.tokens, sampling=sampling, enable_pdl=True, **options
        ).tokens

    runners: dict[str, h.Runner] = {
        "ours": lambda own: call(*own, **settings),
        "ours ordinary": lambda own: call(own[0], own[0].target),
    }
    rows_read = 1 if op == "propose" else shape.drafts + 1
    return h.Case(h.rotation(make, rows_read * shape.level_bytes), runners, None, _emitted)


def _emitted(_: str, results: list[torch.Tensor]) -> tuple[str, float]:
    tokens = torch.cat(results)
    return "tokens", (tokens >= 0).sum().item() / len(tokens)


def cases() -> h.Cases:
    for op, corner in product(("verify", "propose", "top 20"), CORNERS):
        yield f"corner {op} {corner}", partial(case, op, corner)
