"""The calls of `flashinfer.sampling` that a speculative step makes.

`seed` and `offset` are both ints, or both tensors of one value or of one for each output row. If
either is None, `generator` supplies the randomness. Rows draw independently even with equal seeds,
unless `batch_invariant` is set. `deterministic` has no effect, as results always are.
"""

import torch

from .._launch.checks import choice, expect_drafts, expect_rows, expect_vocabulary, flag, refuse
from .._launch.export import Export, adapter_pdl
from .._launch.gate import expect_dtype, expect_main, expect_tensor
from .._ops.seeds import draw_seed
from .._ops.softmax import softmax as _softmax
from .._types.sampling import CONVENTIONS, Floats, Ints, as_int64

__all__ = [
    "chain_speculative_sampling",
    "sampling_from_logits",
    "softmax",
    "top_k_top_p_sampling_from_logits",
]

_VERIFY, _SAMPLE = Export("from_probs", "verify_with_seed"), Export("verify", "sample_indexed")
_ORDERS = {"top_k_first": CONVENTIONS["transformers"], "joint": CONVENTIONS["sglang"]}
# What torch can convert to float32 without dropping a part of it.
_REALS = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
}


def softmax(
    logits: torch.Tensor,
    temperature: Floats | None = None,
    enable_pdl: bool | None = None,
    *,
    batch_invariant: bool = False,
    out_dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`specdec_jit.softmax`, which is always batch-invariant. `enable_pdl=None` means on."""
    out_dtype = torch.float32 if out_dtype is None else out_dtype
    temperature = _wide("temperature", temperature)
    return _softmax(logits, temperature, adapter_pdl(enable_pdl), out=out, out_dtype=out_dtype)


def chain_speculative_sampling(
    draft_probs: torch.Tensor,
    draft_token_ids: torch.Tensor,
    target_probs: torch.Tensor,
    maybe_output_accepted_token_num: torch.Tensor | None = None,
    maybe_output_emitted_draft_token_num: torch.Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    seed: Ints | None = None,
    offset: Ints | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Verify sampled chains by the token rule.

    Args:
        draft_probs: [B, K, V]. Rows must sum to 1.
        draft_token_ids: [B, K]. An id outside the vocabulary ends its chain.
        target_probs: [B, K+1, V]. Rows must sum to 1.
        maybe_output_accepted_token_num, maybe_output_emitted_draft_token_num: int32 [B] counters
            to add to, in place of new ones that start at 0.

    Returns:
        The int32 [B, K+1] tokens (accepted drafts, one more, then -1), and the two counters: the
        drafts that passed their own test, even after a rejection, and the drafts emitted.
    """
    draft_token_ids = expect_main("draft_token_ids", draft_token_ids)
    batch, nodes = expect_drafts("draft_token_ids", draft_token_ids, with_root=False)
    p, q = _dense("target_probs", target_probs), _dense("draft_probs", draft_probs)
    tokens = draft_token_ids.new_empty((batch, nodes), dtype=torch.int32)
    old_passed, old_emitted = maybe_output_accepted_token_num, maybe_output_emitted_draft_token_num
    passed = tokens.new_empty(batch) if old_passed is None else old_passed
    emitted = tokens.new_empty(batch) if old_emitted is None else old_emitted
    seed, offset = _randomness(seed, offset, generator, tokens)
    fields = {
        "draft_token_ids": draft_token_ids,
        "target_probs": p,
        "draft_probs": q,
        "seed": seed,
        "offset": offset,
        "adds_to_passed": old_passed is not None,
        "adds_to_emitted": old_emitted is not None,
        "out_tokens": tokens,
        "out_passed": passed,
        "out_emitted": emitted,
    }
    _VERIFY.launch(fields, adapter_pdl(), writes_ours=old_passed is None and old_emitted is None)
    return tokens, passed, emitted


def sampling_from_logits(
    logits: torch.Tensor,
    indices: torch.Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Ints | None = None,
    offset: Ints | None = None,
    *,
    batch_invariant: bool = False,
    temperature: Floats | None = None,
    return_logprob: bool = False,
    out: torch.Tensor | None = None,
    logprob_out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`top_k_top_p_sampling_from_logits` with no filters."""
    return top_k_top_p_sampling_from_logits(
        *(logits, 0, 1.0, indices),
        generator=generator,
        check_nan=check_nan,
        seed=seed,
        offset=offset,
        batch_invariant=batch_invariant,
        temperature=temperature,
        return_logprob=return_logprob,
        out=out,
        logprob_out=logprob_out,
    )


def top_k_top_p_sampling_from_logits(
    logits: torch.Tensor,
    top_k: Ints,
    top_p: Floats,
    indices: torch.Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Ints | None = None,
    offset: Ints | None = None,
    top_k_max: int | None = None,
    *,
    batch_invariant: bool = False,
    temperature: Floats | None = None,
    return_logprob: bool = False,
    return_kept_logprob: bool = False,
    out: torch.Tensor | None = None,
    logprob_out: torch.Tensor | None = None,
    kept_logprob_out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Draw a token from each row of `logits` [B, V], as int32 [B]. Ties at a cut all stay.

    Args:
        top_k, top_p, temperature: a scalar, or a value for each row of `logits`.
        indices: the row for each draw instead. The result then has their shape and dtype, and an
            index outside `logits` gives id 0.
        filter_apply_order: with "top_k_first", `top_p` is a share of what top-k leaves, and with
            "joint", of the whole row.
        check_nan: wait for the device, and raise `ValueError` if a logit is NaN.
        top_k_max: no effect, as k has no cap.
        batch_invariant: a draw depends on its own seed and offset, and not on its place. Each then
            needs its own.
        out: an int32 tensor to write and return.

    Raises:
        ValueError: for the options about log-probabilities, among others.
    """
    logits = expect_main("logits", logits)
    refuse(
        return_logprob=return_logprob,
        return_kept_logprob=return_kept_logprob,
        logprob_out=logprob_out is not None,
        kept_logprob_out=kept_logprob_out is not None,
    )
    order = choice("filter_apply_order", filter_apply_order, _ORDERS)
    batch_invariant = flag("batch_invariant", batch_invariant)
    if flag("check_nan", check_nan) and _checked_floats("logits", logits).isnan().any():
        raise ValueError("logits holds a NaN")
    draws = (logits if indices is None else expect_main("indices", indices)).shape[:1]
    expect_rows("logits" if indices is None else "indices", sum(draws))
    seed, offset = _randomness(seed, offset, generator, logits)
    has_own_seeds = isinstance(seed, torch.Tensor) and seed.dim() > 0
    if batch_invariant and not has_own_seeds and draws != (1,) and draws != (0,):
        raise ValueError("batch_invariant needs seed and offset tensors with a value for each draw")
    tokens = logits.new_empty(draws, dtype=torch.int32) if out is None else out
    fields = {
        "logits": logits,
        "indices": indices,
        "temperature": _wide("temperature", temperature),
        "top_k": as_int64("top_k", top_k),
        "top_p": _wide("top_p", top_p),
        "seed": seed,
        "offset": offset,
        "convention": order,
        "seed_is_shared": not batch_invariant,
        "out": tokens,
    }
    _SAMPLE.launch(fields, adapter_pdl(), writes_ours=out is None)
    return tokens.to(indices.dtype) if indices is not None and out is None else tokens


def _wide(argument: str, setting: Floats | None) -> Floats | None:
    if isinstance(setting, torch.Tensor) and setting.dtype in (torch.float16, torch.bfloat16):
        return expect_tensor(argument, setting).float()
    return setting


def _checked_floats(argument: str, rows: torch.Tensor) -> torch.Tensor:
    rows = expect_dtype(argument, rows, _REALS, "of a real dtype")
    expect_vocabulary(argument, rows)
    return rows


def _dense(argument: str, probs: torch.Tensor) -> torch.Tensor:
    probs = _checked_floats(argument, probs).float()
    return probs if probs.stride()[-1:] == (1,) else probs.contiguous()


def _randomness(
    seed: Ints | None, offset: Ints | None, generator: torch.Generator | None, beside: torch.Tensor
) -> tuple[Ints, Ints]:
    if seed is None or offset is None:
        return draw_seed(generator, beside), 0
    if isinstance(seed, torch.Tensor) != isinstance(offset, torch.Tensor):
        raise ValueError("seed and offset must both be ints or both be tensors")
    return _signed("seed", seed), _signed("offset", offset)


def _signed(argument: str, value: Ints) -> Ints:
    if not isinstance(value, torch.Tensor):
        return as_int64(argument, value)
    value = expect_tensor(argument, value)
    value = value.view(torch.int64) if value.dtype == torch.uint64 else value
    return value[0] if value.shape == (1,) else value
