"""Verification of speculative drafts."""

import torch

from ._kernels import expect_tensor, kernels
from ._result import VerifyResult
from ._seeds import Floats, Ints, seed_and_offset


def verify_chain(
    target_logits: torch.Tensor,
    draft_tokens: torch.Tensor,
    draft_logits: torch.Tensor | None = None,
    *,
    draft_probs: torch.Tensor | None = None,
    draft_temperature: Floats | None = None,
    cu_rows: torch.Tensor | None = None,
    rule: str = "token",
    out: VerifyResult | None = None,
    temperature: Floats = 1.0,
    seed: Ints | None = None,
    offset: Ints | None = None,
    generator: torch.Generator | None = None,
    enable_pdl: bool | None = False,
) -> VerifyResult:
    """Decide which drafts stand and which token follows them, in one launch.

    The emitted tokens follow the target's distribution exactly. Without `draft_logits` or
    `draft_probs` the drafts count as fixed (argmax, n-gram), and the token at depth j is
    `sample(row j, seed=seed, offset=offset + j)`. Each setting is a scalar or a [B] tensor.

    Args:
        target_logits: [B, K+1, V], or [rows, V] with `cu_rows`. Row j judges draft j.
        draft_tokens: [B, K], int32 or int64. A -1 ends that request's chain.
        draft_logits: [B, K, V]: what the drafts were sampled from, before the temperature.
        draft_probs: the same as probabilities, instead. Each row is divided by its sum.
        draft_temperature: for `draft_logits`; by default `temperature`. 0 means fixed drafts.
        cu_rows: [B+1]. Request b owns packed rows `cu_rows[b]` up to `cu_rows[b+1]`, one for
            each of its drafts and one more.
        rule: how sampled drafts are judged. "token" tests them one by one.
        out: a result of the same shapes to overwrite and return.
        temperature: 0 is greedy, with the lowest id on ties.
        seed: as a [B] tensor, makes each request's result depend on its own inputs alone. An int
            is mixed with the row number. None draws one from `generator`.
        offset: the position of the first token to be emitted; by default 0. With a `seed`, it
            must grow from step to step, or the steps repeat each other's random numbers.
        generator: by default torch's own for the device.
        enable_pdl: use programmatic dependent launch. No effect before sm_90 or on the CPU.

    Raises:
        ValueError, TypeError: for a bad argument, before anything is launched. Bad values inside
            tensors set `status` instead.
    """
    module = kernels("verify", "target_logits", target_logits)
    if rule != "token":
        raise ValueError(f'rule must be "token", got {rule!r}')
    if out is None:
        out = _new_result(target_logits, draft_tokens)
    elif not isinstance(out, VerifyResult):
        raise TypeError(f"out must be a VerifyResult, got {type(out).__name__}")
    seed, offset = seed_and_offset(seed, offset, generator, temperature, target_logits.device)
    module.verify_chain(
        target_logits,
        draft_tokens,
        cu_rows,
        *(temperature, seed, offset),
        *(draft_logits, draft_probs, draft_temperature),
        *(out.tokens, out.num_accepted, out.status),
        bool(enable_pdl),
    )
    return out


def _new_result(logits: torch.Tensor, draft_tokens: torch.Tensor) -> VerifyResult:
    expect_tensor("draft_tokens", draft_tokens)
    if draft_tokens.dim() != 2:
        raise ValueError(f"draft_tokens must have shape [B, K], got {list(draft_tokens.shape)}")
    requests, drafts = draft_tokens.shape
    tokens = logits.new_empty((requests, drafts + 1), dtype=torch.int32)
    return VerifyResult(tokens, tokens.new_empty(requests), tokens.new_empty(requests))
