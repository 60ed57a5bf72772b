"""Verification of speculative drafts."""

import torch

from ._kernels import expect_tensor, kernels
from ._result import VerifyResult
from ._seeds import Floats, Ints, seed_and_offset
from ._vocabulary import DraftVocabulary, places_of

_RULES = ("token", "block")


def verify_chain(
    target_logits: torch.Tensor,
    draft_tokens: torch.Tensor,
    draft_logits: torch.Tensor | None = None,
    *,
    draft_probs: torch.Tensor | None = None,
    draft_temperature: Floats | None = None,
    draft_vocabulary: DraftVocabulary | None = None,
    cu_rows: torch.Tensor | None = None,
    rule: str = "token",
    logprobs: bool = False,
    stop_tokens: torch.Tensor | None = None,
    max_tokens: Ints | None = None,
    out: VerifyResult | None = None,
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
) -> VerifyResult:
    """Decide which drafts stand and which token follows them, in one launch.

    The emitted tokens follow the target's distribution exactly. Without `draft_logits` or
    `draft_probs` the drafts count as fixed (argmax, n-gram), and the token at depth j is
    `sample(row j, seed=seed, offset=offset + j)`. Each setting is a scalar or a [B] tensor.

    Args:
        target_logits: [B, K+1, V], or [rows, V] with `cu_rows`. Row j judges draft j.
        draft_tokens: [B, K], int32 or int64. A -1 ends that request's chain.
        draft_logits: [B, K, V]: what the drafts were sampled from, before the temperature. If its
            V is not the target's, the ids that one of them lacks have probability 0 there.
        draft_probs: the same as probabilities, instead. Each row is divided by its sum.
        draft_temperature: for `draft_logits`; by default `temperature`. 0 means fixed drafts.
        draft_vocabulary: for draft rows that number their tokens differently.
        cu_rows: [B+1]. Request b owns packed rows `cu_rows[b]` up to `cu_rows[b+1]`, one for
            each of its drafts and one more.
        rule: how sampled drafts are judged. "token" tests them one by one; "block" judges the
            chain as a whole, reads every row, and accepts more. Both are exact.
        logprobs: also return the log-probability of each emitted token, after the bitmask and the
            temperature (1 for a greedy request) and before top-k, top-p and min-p.
        stop_tokens: [S] or [B, S], padded with -1. Nothing is emitted after one of these.
        max_tokens: how many tokens the request may still emit.
        out: a result of the same shapes to overwrite and return.
        temperature: 0 is greedy, with the lowest id on ties.
        top_k: keep the k likeliest tokens. 0 or less keeps all.
        top_p: of those, keep a token if the ones likelier than it make up less than this share.
        min_p: keep a token if it is at least this many times as likely as the likeliest. Tokens
            tied at any of the three cuts all stay.
        token_bitmask: int32, like `target_logits` but ceil(V / 32) wide. Bit i % 32 of word
            i // 32 allows token i, as in xgrammar. Applied first.
        slots: [B]. Request b then takes entry `slots[b]` of every setting tensor, of `stop_tokens`
            and of the draft rows, which all have an entry per slot.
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
    if rule not in _RULES:
        raise ValueError(f"rule must be one of {_RULES}, got {rule!r}")
    if out is None:
        cuts = stop_tokens is not None or max_tokens is not None
        out = _new_result(target_logits, draft_tokens, logprobs, cuts)
    elif not isinstance(out, VerifyResult):
        raise TypeError(f"out must be a VerifyResult, got {type(out).__name__}")
    seed, offset = seed_and_offset(seed, offset, generator, temperature, target_logits.device)
    module.verify_chain(
        *(target_logits, draft_tokens, cu_rows),
        *(slots, temperature, top_k, top_p, min_p, seed, offset, token_bitmask),
        *(draft_logits, draft_probs, draft_temperature, *places_of(draft_vocabulary)),
        *(_RULES.index(rule), stop_tokens, max_tokens),
        *(out.tokens, out.num_accepted, out.status),
        *(bool(logprobs), out.logprobs, out.num_emitted, out.finish),
        bool(enable_pdl),
    )
    return out


def _new_result(
    logits: torch.Tensor, draft_tokens: torch.Tensor, logprobs: bool, cuts: bool
) -> VerifyResult:
    expect_tensor("draft_tokens", draft_tokens)
    if draft_tokens.dim() != 2:
        raise ValueError(f"draft_tokens must have shape [B, K], got {list(draft_tokens.shape)}")
    requests, drafts = draft_tokens.shape
    tokens = logits.new_empty((requests, drafts + 1), dtype=torch.int32)
    return VerifyResult(
        tokens,
        num_accepted=tokens.new_empty(requests),
        status=tokens.new_empty(requests),
        logprobs=torch.empty_like(tokens, dtype=torch.float32) if logprobs else None,
        num_emitted=tokens.new_empty(requests) if cuts else None,
        finish=tokens.new_empty(requests) if cuts else None,
    )
