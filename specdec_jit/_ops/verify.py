"""Verification of speculative drafts."""

from typing import Any

import torch

from .._launch import abi
from .._launch.checks import choice, expect_drafts, scalar
from .._launch.export import Export, Fields
from .._launch.gate import expect_logits, expect_main
from .._types.logprobs import KINDS, Logprobs, new_fields, new_notes
from .._types.probs import DenseProbs, Probs, SparseProbs
from .._types.result import VerifyResult
from .._types.sampling import (
    UNSET_INT,
    UNSET_ONE,
    UNSET_ZERO,
    Floats,
    Ints,
    Sampling,
    UnsetFloat,
    settings_of,
)
from .._types.tuner import DraftTuner, lesson_fields
from .._types.vocabulary import DraftVocabulary, vocabulary_fields
from .drawn import restored_drafts
from .seeds import complete_seed

RULES = {name: code for name, code in abi.members("Rule").items() if name != "longest"}
_DRAFTINGS = abi.members("Drafting")
FIXED = _DRAFTINGS.pop("fixed")
_MEDUSAS = 0.09, 0.3
_THRESHOLD, _ALPHA = map(UnsetFloat, _MEDUSAS)

# Chains and trees each have a first call, which waits for its tuned kernel.
VERIFY, _VERIFY_TREE = Export("verify", "verify"), Export("verify", "verify")


def verify_chain(
    target_logits: torch.Tensor,
    draft_tokens: torch.Tensor,
    draft_logits: torch.Tensor | None = None,
    *,
    draft_probs: torch.Tensor | Probs | None = None,
    draft_temperature: Floats | None = None,
    draft_vocabulary: DraftVocabulary | None = None,
    cu_rows: torch.Tensor | None = None,
    rule: str = "token",
    typical_threshold: float = _THRESHOLD,
    typical_alpha: float = _ALPHA,
    logprobs: bool | Logprobs = False,
    stop_tokens: torch.Tensor | None = None,
    max_tokens: Ints | None = None,
    out: VerifyResult | None = None,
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
    tuner: DraftTuner | None = None,
) -> VerifyResult:
    """Decide which drafts stand and which token follows them, in one launch.

    The emitted tokens follow the target's distribution exactly. Without `draft_logits` or
    `draft_probs` the drafts count as fixed (argmax, n-gram), and the token at depth j is
    `sample(row j, seed=seed, offset=offset + j)`.

    Args:
        target_logits: [B, K+1, V], or [rows, V] with `cu_rows`. Row j judges draft j.
        draft_tokens: [B, K], int32 or int64. A -1 ends that request's chain.
        draft_logits: [B, K, V]: what the drafts were sampled from, before the temperature. If its
            V is not the target's, the ids that one of them lacks have probability 0 there.
        draft_probs: instead, the q that `propose` gave, or your own `SparseProbs` [B, K, M] or
            rows of probabilities. Each list or row is divided by its sum.
        draft_temperature: for `draft_logits`; by default `temperature`. 0 means fixed drafts.
        draft_vocabulary: for draft rows that number their tokens differently.
        cu_rows: [B+1]. Request b owns packed rows `cu_rows[b]` up to `cu_rows[b+1]`, one for
            each of its drafts and one more.
        rule: how sampled drafts are judged. "token" tests them one by one; "block" judges the
            chain as a whole, reads every row, and accepts more. Both are exact. "typical" is
            Medusa's lossy rule for fixed drafts, and changes the distribution of the text.
        typical_threshold, typical_alpha: under that rule a draft passes if its probability is
            above `min(typical_threshold, typical_alpha * exp(-entropy))`.
        logprobs: also return the log-probability of each emitted token, after the bitmask, the
            penalties and the temperature (1 for a greedy request) and before top-k, top-p and
            min-p. A `Logprobs` asks for more, or for another distribution.
        out: a result of the same shapes to overwrite and return.
        sampling: the temperature, filters, penalties, seeds and stops of each request.
        temperature, top_k, top_p, min_p, seed, offset, stop_tokens, max_tokens: shorthand for a
            `Sampling` with those fields. Give either these or `sampling`.
        token_bitmask: int32, like `target_logits` but ceil(V / 32) wide. Bit i % 32 of word
            i // 32 allows token i, as in xgrammar. Applied first.
        slots: [B]. Request b then takes entry `slots[b]` of every setting tensor, of `stop_tokens`
            and of the draft rows, which all have an entry per slot.
        generator: draws the seed if there is none; by default torch's own for the device.
        tuner: the one that `propose` has used, which then learns in two further launches.
        enable_pdl: use programmatic dependent launch. If the next kernel does too, it must wait for
            this one before it reads the result. No effect before sm_90 or on the CPU.

    Raises:
        ValueError, TypeError: for a bad argument, before the launch. Bad values inside
            tensors set `status` instead.
    """
    fields = settings_of(
        sampling, temperature, top_k, top_p, min_p, seed, offset, stop_tokens, max_tokens
    )
    fields["draft_tokens"] = draft_tokens
    return run_verification(
        VERIFY, target_logits, fields, draft_logits=draft_logits, draft_probs=draft_probs,
        draft_temperature=draft_temperature, draft_vocabulary=draft_vocabulary, cu_rows=cu_rows,
        rule=rule, typical_threshold=typical_threshold, typical_alpha=typical_alpha,
        logprobs=logprobs, out=out, token_bitmask=token_bitmask, slots=slots, generator=generator,
        enable_pdl=enable_pdl, tuner=tuner,
    )  # fmt: skip


def verify_tree(
    target_logits: torch.Tensor,
    tokens: torch.Tensor,
    parents: torch.Tensor,
    draft_logits: torch.Tensor | None = None,
    *,
    draft_probs: torch.Tensor | Probs | None = None,
    draft_temperature: Floats | None = None,
    draft_vocabulary: DraftVocabulary | None = None,
    drafting: str | None = None,
    cu_rows: torch.Tensor | None = None,
    rule: str = "token",
    typical_threshold: float = _THRESHOLD,
    typical_alpha: float = _ALPHA,
    logprobs: bool | Logprobs = False,
    stop_tokens: torch.Tensor | None = None,
    max_tokens: Ints | None = None,
    out: VerifyResult | None = None,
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
) -> VerifyResult:
    """Decide which path through each tree of drafts stands and which token follows, in one launch.

    Only the rows that the walk reaches matter. Arguments not listed are those of `verify_chain`.

    Args:
        target_logits: [B, N, V], or [rows, V] with `cu_rows`, in which case a request has only as
            many nodes as rows. Row n judges the children of node n. N is at most 1024.
        tokens: [B, N]. Column 0, the root, is ignored. A -1 leaves out that node and its subtree.
        parents: [N] or [B, N]: -1 for the root, and otherwise an earlier node. Sampled siblings
            must be numbered in the order in which they were drawn.
        draft_logits: [B, N, V]. Row n is what the children of node n were drawn from.
        drafting: how they were drawn, required with `draft_logits` or `draft_probs`:
            "with_replacement", "without_replacement", or "mixed", where all siblings but the
            first are fixed, and the first is drawn from the other tokens. With the q of `propose`,
            nodes may be pruned by setting their tokens to -1.

    Returns:
        The result, whose `nodes` holds the accepted path.
    """
    fields = settings_of(
        sampling, temperature, top_k, top_p, min_p, seed, offset, stop_tokens, max_tokens
    )
    with_q = draft_logits is not None or draft_probs is not None
    fields |= tree_fields(tokens, parents, drafting, with_q)
    return run_verification(
        _VERIFY_TREE, target_logits, fields, draft_logits=draft_logits, draft_probs=draft_probs,
        draft_temperature=draft_temperature, draft_vocabulary=draft_vocabulary, cu_rows=cu_rows,
        rule=rule, typical_threshold=typical_threshold, typical_alpha=typical_alpha,
        logprobs=logprobs, out=out, token_bitmask=token_bitmask, slots=slots, generator=generator,
        enable_pdl=enable_pdl,
    )  # fmt: skip


def tree_fields(
    tokens: torch.Tensor, parents: torch.Tensor, drafting: str | None = None, with_q: bool = False
) -> Fields:
    if drafting is not None and not with_q:
        raise ValueError("drafting applies only to draft_logits or draft_probs")
    code = drafting_code(drafting) if with_q else FIXED
    return {"is_tree": True, "tokens": tokens, "parents": parents, "drafting": code}


def drafting_code(drafting: str | None) -> int:
    return choice("drafting", drafting, _DRAFTINGS)


def run_verification(
    export: Export,
    logits: torch.Tensor,
    fields: Fields,
    *,
    draft_logits: torch.Tensor | None = None,
    draft_probs: torch.Tensor | Probs | None = None,
    draft_temperature: Floats | None = None,
    draft_vocabulary: DraftVocabulary | None = None,
    cu_rows: torch.Tensor | None = None,
    rule: str = "token",
    typical_threshold: float = _THRESHOLD,
    typical_alpha: float = _ALPHA,
    logprobs: bool | Logprobs = False,
    out: VerifyResult | None = None,
    token_bitmask: torch.Tensor | None = None,
    slots: torch.Tensor | None = None,
    generator: torch.Generator | None = None,
    enable_pdl: bool | None = False,
    tuner: DraftTuner | None = None,
) -> VerifyResult:
    """Add the options of `verify_chain` to `fields`, which has the settings and the drafts.

    Only the options that are in use become fields, since each one costs a call time.
    """
    # With `out`, nothing here looks into the logits, and the launch finds what else may be odd.
    if out is None or type(logits) is not torch.Tensor or not (logits.is_cuda or logits.is_cpu):
        logits = expect_main("target_logits", logits)
    fields["target_logits"] = logits
    if type(rule) is not str or rule != "token":
        fields["rule"] = choice("rule", rule, RULES)
    if rule == "typical" or not type(typical_threshold) is type(typical_alpha) is UnsetFloat:
        fields["typical_threshold"] = _or_default(typical_threshold, _MEDUSAS[0])
        fields["typical_alpha"] = _or_default(typical_alpha, _MEDUSAS[1])
    if cu_rows is not None:
        fields["cu_rows"] = cu_rows
    if slots is not None:
        fields["slots"] = slots
    if token_bitmask is not None:
        fields["token_bitmask"] = token_bitmask
    if draft_logits is not None or draft_probs is not None:
        if rule == "typical":
            raise ValueError('rule="typical" takes neither draft_logits nor draft_probs')
        fields |= _q_fields(draft_logits, draft_probs, draft_temperature, draft_vocabulary)
    if draft_temperature is not None:
        fields["draft_temperature"] = draft_temperature
    if draft_vocabulary is not None:
        fields |= vocabulary_fields(draft_vocabulary)

    if tuner is not None:
        requests, nodes = _shape_of(fields)
        fields |= lesson_fields(tuner, requests * nodes)

    if type(logprobs) is not bool and not isinstance(logprobs, Logprobs):
        logprobs = _as_flag(logprobs)
    is_ours = out is None
    if out is None:
        out = _new_result(logits, fields, logprobs)
    elif not isinstance(out, VerifyResult):
        raise TypeError(f"out must be a VerifyResult, got {type(out).__name__}")
    _add_outputs(fields, out, logprobs)
    complete_seed(fields, generator, logits)
    if isinstance(draft_probs, (SparseProbs, DenseProbs)) and draft_probs.drawn is not None:
        fields["drawn"] = draft_probs.drawn
        fields |= restored_drafts(
            expect_main("target_logits", logits), fields, draft_probs, enable_pdl
        )
    export.launch(fields, enable_pdl, writes_ours=is_ours)
    return out


def _as_flag(logprobs: Any) -> bool:
    value = scalar("logprobs", logprobs)
    if value is not None and not (isinstance(value, (int, float)) and value in (0, 1)):
        raise TypeError(
            f"logprobs must be a bool or a Logprobs, got {value!r}. For that many of the likeliest"
            f" tokens, pass Logprobs(top={value!r})."
        )
    return bool(value)


def _or_default(value: float, default: float) -> float:
    """In torch 2.11, torch.compile cannot turn an `UnsetFloat` into a plain one."""
    return default if type(value) is UnsetFloat else value


def _q_fields(
    logits: torch.Tensor | None,
    probs: torch.Tensor | Probs | None,
    temperature: Floats | None,
    vocabulary: DraftVocabulary | None,
) -> Fields:
    if isinstance(probs, DenseProbs):
        if not (logits is temperature is vocabulary is None):
            raise ValueError(
                "a DenseProbs as draft_probs excludes draft_logits, draft_temperature and"
                " draft_vocabulary, since propose has applied those"
            )
        rows = expect_logits("draft_probs.log_weights", probs.log_weights)
        return {"draft_logits": rows, "draft_temperature": 1.0}
    if not isinstance(probs, SparseProbs):
        return {"draft_logits": logits, "draft_probs": probs}
    if probs.ids is None or probs.probs is None:
        raise TypeError("draft_probs must have both ids and probs, got None")
    return {"draft_logits": logits, "draft_probs": probs.probs, "draft_ids": probs.ids}


def _shape_of(fields: Fields) -> tuple[int, int]:
    """Return the number of requests, and of each one's nodes."""
    name = "tokens" if "tokens" in fields else "draft_tokens"
    return expect_drafts(name, fields[name], with_root=name == "tokens")


def _add_outputs(fields: Fields, out: VerifyResult, logprobs: bool | Logprobs) -> None:
    fields["out_tokens"], fields["out_status"] = out.tokens, out.status
    fields["out_num_accepted"] = out.num_accepted
    if "tokens" in fields:
        fields["out_nodes"] = out.nodes
    if not (out.num_emitted is out.finish is None):
        fields["out_num_emitted"], fields["out_finish"] = out.num_emitted, out.finish
    if logprobs or out.logprobs is not None:
        fields["wants_logprobs"], fields["out_logprobs"] = logprobs is not False, out.logprobs
    if isinstance(logprobs, Logprobs):
        if logprobs.entropy and out.entropy is None:
            raise TypeError("out.entropy must be a tensor, got None")
        logits = expect_main("target_logits", fields["target_logits"])
        fields |= {
            "logprobs_of": KINDS[logprobs.of],
            "top": logprobs.top,
            "out_ranks": out.ranks,
            "out_top_ids": out.top_ids,
            "out_top_logprobs": out.top_logprobs,
            "out_entropy": out.entropy,
            "notes": new_notes(logits, *_shape_of(fields)),
        }
    elif not (out.ranks is out.top_ids is out.top_logprobs is out.entropy is None):
        raise ValueError("out has fields that only logprobs=Logprobs(...) fills")


def _new_result(logits: torch.Tensor, call: Fields, logprobs: bool | Logprobs) -> VerifyResult:
    requests, nodes = _shape_of(call)
    tokens = logits.new_empty(requests, nodes, dtype=torch.int32)
    counts = tokens.new_empty(requests)
    fields = {"tokens": tokens, "num_accepted": counts, "status": torch.empty_like(counts)}
    if "tokens" in call:
        fields["nodes"] = torch.empty_like(tokens)
    if logprobs:
        fields["logprobs"] = torch.empty_like(tokens, dtype=torch.float32)
    if isinstance(logprobs, Logprobs):
        fields |= new_fields(logprobs, tokens)
    if "stop_tokens" in call or "max_tokens" in call:
        fields |= {"num_emitted": torch.empty_like(counts), "finish": torch.empty_like(counts)}
    if torch.compiler.is_compiling():
        return VerifyResult(**fields)
    result = object.__new__(VerifyResult)  # a frozen dataclass takes a microsecond to initialise
    vars(result).update(fields)
    return result
