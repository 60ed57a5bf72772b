"""Softmax with a temperature."""

import torch

from .._launch.checks import expect_rows, expect_vocabulary
from .._launch.export import Export
from .._launch.gate import FLOATS, expect_main
from .._types.sampling import Floats

_SOFTMAX = Export("softmax", "softmax")


def softmax(
    logits: torch.Tensor,
    temperature: Floats | None = None,
    enable_pdl: bool | None = False,
    *,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype = torch.float32,
) -> torch.Tensor:
    """Return `softmax(logits / temperature)` over the last dimension.

    A row with a NaN, a +inf or only -inf, or whose temperature tensor holds a negative or
    non-finite value, comes out as NaN.

    Args:
        logits: [..., V] in float32, float16 or bfloat16, with any strides. Never written.
        temperature: None for 1, a number, or a float32 or float64 tensor shaped like the first
            dimensions of `logits`: [B] or [B, K] for [B, K, V]. At 0 the row is one-hot at its
            first largest logit.
        enable_pdl: use programmatic dependent launch. If the next kernel does too, it must wait for
            this one before it reads the result. No effect before sm_90 or on the CPU.
        out: where to write. Shaped like `logits`, and contiguous in its last dimension.
        out_dtype: float32, float16 or bfloat16. With `out`, it may be left at its default.
    """
    logits = expect_main("logits", logits)
    if out_dtype is not torch.float32 and (
        type(out_dtype) is not torch.dtype or out_dtype not in FLOATS
    ):
        got = out_dtype if type(out_dtype) is torch.dtype else type(out_dtype).__name__
        raise TypeError(f"out_dtype must be float32, float16 or bfloat16, got {got}")
    is_ours = out is None
    if out is None:
        expect_rows("logits", logits.numel() // expect_vocabulary("logits", logits))
        out = torch.empty_like(logits, dtype=out_dtype, memory_format=torch.contiguous_format)
    elif isinstance(out, torch.Tensor) and out_dtype not in (torch.float32, out.dtype):
        raise TypeError(f"out is {out.dtype}, but out_dtype is {out_dtype}")
    temperature = 1.0 if temperature is None else temperature
    fields = {"logits": logits, "temperature": temperature, "out": out}
    _SOFTMAX.launch(fields, enable_pdl, writes_ours=is_ours)
    return out
