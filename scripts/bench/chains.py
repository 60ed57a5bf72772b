"""The chain cases, from logits to tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch

from . import harness as h
from .chain_pipelines import Chains, Mode, Pipelines, Shape

Logits = Callable[[int, int], torch.Tensor]

MODES = {
    "greedy": Mode(temperature=0.0),
    "temp": Mode(),
    "top-p": Mode(top_p=0.9),
    "top-k+p": Mode(top_k=50, top_p=0.9),
    "q temp": Mode(sampled=True),
    "q top-k+p": Mode(sampled=True, top_k=50, top_p=0.9),
    "q block": Mode(sampled=True, rule="block"),
}


@dataclass(frozen=True)
class Models:
    """The target's logits, and the noise with which the drafter sees them."""

    logits: Logits = h.model_like_logits
    sharpness: float = 1.0
    noise: float = 1.0


POOR_DRAFTER = Models()
DRAFTERS = {"good": Models(sharpness=1.6, noise=0.9), "perfect": Models(sharpness=4, noise=0.3)}

# The filters' hard cases: a nucleus of tens of thousands, and rows with only a few distinct values.
HARD_ROWS: dict[str, Logits] = {
    "flat": lambda rows, size: torch.randn(rows, size, device=h.DEVICE),
    "tied": lambda rows, size: torch.randn(rows, size, device=h.DEVICE).round(),
}

# The lengths, vocabularies, dtypes and drafters of today's deployments.
SERVED_MODES = "greedy", "temp", "top-k+p", "q temp", "q top-k+p"
SERVED = [
    (Shape(1, 3, 151936, torch.float32), "good"),
    (Shape(16, 3, 151936), "good"),
    (Shape(32, 1, 201088), "good"),
    (Shape(32, 3, 151936, torch.float32), "good"),
    (Shape(16, 7, 151936), "perfect"),
    (Shape(128, 3, 151936), "good"),
    (Shape(16, 15, 248320), "good"),
]


def pick_drafts(draft_logits: torch.Tensor, mode: Mode) -> torch.Tensor:
    scores = draft_logits.float() / h.TEMPERATURE
    if mode.sampled:
        scores -= torch.empty_like(scores).exponential_().log_()
    return scores.argmax(-1)


def make(shape: Shape, mode: Mode, models: Models = POOR_DRAFTER) -> Chains:
    batch, nodes = shape.batch, shape.drafts + 1
    target = (
        models.logits(batch * nodes, shape.vocabulary).view(batch, nodes, -1) * models.sharpness
    )
    draft = torch.randn_like(target[:, :-1]).mul_(models.noise).add_(target[:, :-1]).to(shape.dtype)
    tokens = pick_drafts(draft, mode)
    with_root = torch.cat([tokens[:, :1], tokens], 1)
    return Chains(
        target=target.to(shape.dtype),
        draft=draft if mode.sampled else None,
        tokens=tokens.int(),
        with_root=with_root,
        with_root32=with_root.int(),
        coins=torch.rand(batch, nodes, device=h.DEVICE),
        last_coin=torch.rand(batch, device=h.DEVICE),
        seed=torch.randint(1 << 62, (batch,), device=h.DEVICE),
    )


def inputs_for(shape: Shape, mode: Mode, models: Models = POOR_DRAFTER) -> list[Chains]:
    all_rows = shape.drafts + 1 + shape.drafts * mode.sampled
    return h.rotation(partial(make, shape, mode, models), all_rows * shape.level_bytes)


def case(shape: Shape, mode: Mode, models: Models = POOR_DRAFTER) -> h.Case:
    def needed_bytes(accepted: torch.Tensor) -> float:
        return mode.rows_needed(accepted, shape.drafts) * shape.level_bytes

    inputs, runners = inputs_for(shape, mode, models), Pipelines(shape, mode).runners()
    return h.Case(inputs, runners, needed_bytes, h.tokens_per_step, inputs[0].logits)


def served_name(shape: Shape, drafter: str) -> str:
    dtype = str(shape.dtype).removeprefix("torch.")
    return f"B={shape.batch} K={shape.drafts} V={shape.vocabulary} {dtype} {drafter}"


def cases() -> h.Cases:
    for (name, mode), batch in product(MODES.items(), (1, 8, 64, 256)):
        yield f"chain {name} B={batch}", partial(case, Shape(batch), mode)
    for name, (shape, drafter) in product(SERVED_MODES, SERVED):
        served = partial(case, shape, MODES[name], DRAFTERS[drafter])
        yield f"served {name} {served_name(shape, drafter)}", served
    for (rows, logits), name in product(HARD_ROWS.items(), ("top-p", "top-k+p", "q top-k+p")):
        for batch in (1, 64):
            hard = partial(case, Shape(batch), MODES[name], Models(logits))
            yield f"{rows} {name} B={batch}", hard
