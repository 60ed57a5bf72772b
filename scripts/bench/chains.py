"""The chain cases: 4 drafts, from logits to tokens."""

from collections.abc import Callable
from functools import partial
from itertools import product

import torch

from . import harness as h
from .chain_pipelines import DRAFTS, Chains, Mode, Pipelines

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

# The filters' hard cases: a nucleus of tens of thousands, and rows with only a few distinct values.
HARD_ROWS: dict[str, Logits] = {
    "flat": lambda rows, size: torch.randn(rows, size, device=h.DEVICE),
    "tied": lambda rows, size: torch.randn(rows, size, device=h.DEVICE).round(),
}


def pick_drafts(draft_logits: torch.Tensor, mode: Mode) -> torch.Tensor:
    scores = draft_logits.float() / h.TEMPERATURE
    if mode.sampled:
        scores -= torch.empty_like(scores).exponential_().log_()
    return scores.argmax(-1)


def make(batch: int, mode: Mode, logits: Logits = h.model_like_logits) -> Chains:
    size = h.VOCABULARY
    target = logits(batch * (DRAFTS + 1), size).view(batch, DRAFTS + 1, size)
    draft = (target[:, :DRAFTS] + torch.randn(batch, DRAFTS, size, device=h.DEVICE)).bfloat16()
    tokens = pick_drafts(draft, mode)
    with_root = torch.cat([tokens[:, :1], tokens], 1)
    return Chains(
        target=target.bfloat16(),
        draft=draft if mode.sampled else None,
        tokens=tokens.int(),
        with_root=with_root,
        with_root32=with_root.int(),
        coins=torch.rand(batch, DRAFTS + 1, device=h.DEVICE),
        last_coin=torch.rand(batch, device=h.DEVICE),
        seed=torch.randint(1 << 62, (batch,), device=h.DEVICE),
    )


def _case(batch: int, mode: Mode, logits: Logits = h.model_like_logits) -> h.Case:
    level_bytes = batch * h.VOCABULARY * 2
    all_rows = DRAFTS + 1 + DRAFTS * mode.sampled

    def needed_bytes(accepted: torch.Tensor) -> float:
        return mode.rows_needed(accepted, DRAFTS) * level_bytes

    inputs = h.rotation(partial(make, batch, mode, logits), all_rows * level_bytes)
    return h.Case(inputs, Pipelines(batch, mode).runners(), needed_bytes, h.tokens_per_step)


def cases() -> h.Cases:
    for name, mode in MODES.items():
        for batch in (1, 8, 64, 256):
            yield f"chain {name} B={batch}", partial(_case, batch, mode)
    for (rows, logits), name in product(HARD_ROWS.items(), ("top-p", "top-k+p", "q top-k+p")):
        for batch in (1, 64):
            yield f"{rows} {name} B={batch}", partial(_case, batch, MODES[name], logits)
