"""Plain sampling: one token per row."""

import torch

from .._launch.checks import expect_rows
from .._launch.export import Export
from .._launch.gate import expect_main
from .._types.sampling import UNSET_INT, UNSET_ONE, UNSET_ZERO, Floats, Ints, Sampling, settings_of
from .seeds import complete_seed

_SAMPLE = Export("verify", "sample")


def sample(
    logits: torch.Tensor,
    *,
    temperature: Floats = UNSET_ONE,
    top_k: Ints = UNSET_INT,
    top_p: Floats = UNSET_ONE,
    min_p: Floats = UNSET_ZERO,
    token_bitmask: torch.Tensor | None = None,
    slots: torch.Tensor | None = None,
    seed: Ints | None = None,
    offset: Ints | None = None,
    generator: torch.Generator | None = None,
    enable_pdl: bool | None = False,
    sampling: Sampling | None = None,
) -> torch.Tensor:
    """Draw one token from each row of `logits` [B, V], and return the ids as int32 [B].

    The arguments are those of `verify_chain`. A NaN is an impossible token, and a row with no
    possible token gives id 0. `verify_chain` with no drafts draws the same tokens, and also reports
    such rows, log-probabilities and stops.
    """
    logits = expect_main("logits", logits)
    if len(shape := logits.shape) != 2:
        raise ValueError(f"logits must have shape [B, V], got {list(shape)}")
    expect_rows("logits", shape[0])
    fields = settings_of(sampling, temperature, top_k, top_p, min_p, seed, offset)
    complete_seed(fields, generator, logits)
    out = logits.new_empty(shape[0], dtype=torch.int32)
    fields |= {"logits": logits, "slots": slots, "token_bitmask": token_bitmask, "out": out}
    _SAMPLE.launch(fields, enable_pdl, writes_ours=True)
    return out
