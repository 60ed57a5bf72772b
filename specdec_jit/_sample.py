"""Plain sampling: one token per row."""

import torch

from ._checks import expect_main
from ._launch import launch
from ._seeds import Floats, Ints, as_int64, seed_and_offset


def sample(
    logits: torch.Tensor,
    *,
    temperature: Floats = 1.0,
    top_k: Ints = 0,
    top_p: Floats = 1.0,
    min_p: Floats = 0.0,
    token_bitmask: torch.Tensor | None = None,
    slots: torch.Tensor | None = None,
    seed: Ints | None = None,
    offset: Ints | None = None,
    generator: torch.Generator | None = None,
    enable_pdl: bool | None = False,
) -> torch.Tensor:
    """Draw one token from each row of `logits` [B, V], and return the ids as int32 [B].

    The settings are those of `verify_chain`. A row with a NaN, a +inf or only -inf gives id 0;
    `verify_chain` with no drafts draws the same tokens and also reports such rows,
    log-probabilities and stops.
    """
    expect_main("logits", logits)
    seed, offset = seed_and_offset(seed, offset, generator, temperature, logits)
    out = logits.new_empty(logits.shape[:1], dtype=torch.int32)
    sampling = (
        slots,
        temperature,
        as_int64("top_k", top_k),
        top_p,
        min_p,
        seed,
        offset,
        token_bitmask,
    )
    values = (logits, *sampling, out, bool(enable_pdl))
    launch("chain", "sample", values, (out,))
    return out
