"""Verification of speculative drafts."""

import torch

from .._checks import choice, expect_drafts, flag
from .._gate import expect_main
from .._launch import launch
from .._logprobs import Logprobs, new_fields, new_notes, values_for
from .._result import VerifyResult
from .._sampling import UNSET_INT, UNSET_ONE, UNSET_ZERO, Bound, Sampling, settings_of
from .._seeds import Floats, Ints, seed_unless_given
from .._sparse import SparseProbs
from .._vocabulary import DraftVocabulary, maps_of

_RULES = ("token", "block", "typical")
_DRAFTINGS = ("with_replacement", "without_replacement", "mixed")
_THRESHOLD, _ALPHA = 0.09, 0.3  # Medusa's

# The parents, the ranks and the drafting's code, or nothing for a chain. With ranks, siblings may
# repeat, and of the longest matching paths the one of the lowest rank wins.
Tree = tuple[torch.Tensor, torch.Tensor | None, int] | tuple[()]


def verify_chain(
    target_logits: torch.Tensor,
    draft_tokens: torch.Tensor,
    draft_logits: torch.Tensor | None = None,
    *,
    draft_probs: torch.Tensor | SparseProbs | None = None,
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
        draft_probs: instead, the `SparseProbs` [B, K, M] that `propose` gave, or whole rows of
            probabilities. Each row is divided by its sum.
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
        enable_pdl: use programmatic dependent launch. If the next kernel does too, it must wait for
            this one before it reads the result. No effect before sm_90 or on the CPU.

    Raises:
        ValueError, TypeError: for a bad argument, before the launch. Bad values inside
            tensors set `status` instead.
    """
    bound = settings_of(
        sampling, temperature, top_k, top_p, min_p, seed, offset, stop_tokens, max_tokens
    )
    return run_verification(
        "verify_chain", target_logits, draft_tokens, bound, (), draft_logits, draft_probs,
        draft_temperature, draft_vocabulary, cu_rows, rule, typical_threshold, typical_alpha,
        logprobs, out, token_bitmask, slots, generator, enable_pdl,
    )  # fmt: skip


def verify_tree(
    target_logits: torch.Tensor,
    tokens: torch.Tensor,
    parents: torch.Tensor,
    draft_logits: torch.Tensor | None = None,
    *,
    draft_probs: torch.Tensor | SparseProbs | None = None,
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
            first are fixed, and the first is drawn from the other tokens. A tree that was pruned
            or reordered after sampling is none of these: leave its draft rows out.

    Returns:
        The result, whose `nodes` holds the accepted path.
    """
    tree = tree_of(parents, drafting, draft_logits is not None or draft_probs is not None)
    bound = settings_of(
        sampling, temperature, top_k, top_p, min_p, seed, offset, stop_tokens, max_tokens
    )
    return run_verification(
        "verify_tree", target_logits, tokens, bound, tree, draft_logits, draft_probs,
        draft_temperature, draft_vocabulary, cu_rows, rule, typical_threshold, typical_alpha,
        logprobs, out, token_bitmask, slots, generator, enable_pdl,
    )  # fmt: skip


def tree_of(parents: torch.Tensor, drafting: str | None, with_q: bool) -> Tree:
    if drafting is not None and not with_q:
        raise ValueError("drafting applies only to draft_logits or draft_probs")
    return parents, None, drafting_code(drafting) if with_q else 0


def drafting_code(drafting: str | None) -> int:
    return 1 + choice("drafting", drafting, _DRAFTINGS)


def run_verification(
    function: str,
    logits: torch.Tensor,
    tokens: torch.Tensor,
    bound: Bound,
    tree: Tree = (),
    draft_logits: torch.Tensor | None = None,
    draft_probs: torch.Tensor | SparseProbs | None = None,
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
    module: str = "verify",
    leading: tuple[object, ...] = (),
) -> VerifyResult:
    """Call an export that reads a chain or a tree, after the logits and any `leading` values."""
    # With `out`, nothing here looks into the logits, and the launch finds what else may be odd.
    if out is None or type(logits) is not torch.Tensor or not (logits.is_cuda or logits.is_cpu):
        logits = expect_main("target_logits", logits)
    settings, passed = bound
    rule_code = choice("rule", rule, _RULES)
    if type(logprobs) is not bool and not isinstance(logprobs, Logprobs):
        logprobs = flag("logprobs", logprobs)
    with_q = draft_logits is not None or draft_probs is not None
    if rule == "typical" and with_q:
        raise ValueError('rule="typical" takes neither draft_logits nor draft_probs')
    is_ours = out is None
    if out is None:
        cuts = settings.stop_tokens is not None or settings.max_tokens is not None
        out = _new_result(logits, tokens, len(tree) > 0, logprobs, cuts)
    elif not isinstance(out, VerifyResult):
        raise TypeError(f"out must be a VerifyResult, got {type(out).__name__}")
    asked: tuple[object, ...] = (logprobs,)
    described: tuple[object, ...] = ()
    if isinstance(logprobs, Logprobs):
        asked, described = values_for(logprobs, out)
        shape = expect_drafts("tokens" if tree else "draft_tokens", tokens, len(tree) > 0)
        described += (new_notes(expect_main("target_logits", logits), *shape),)
    elif not (out.ranks is out.top_ids is out.top_logprobs is out.entropy is None):
        raise ValueError("out has fields that only logprobs=Logprobs(...) fills")
    drawn = seed_unless_given(settings, generator, logits)
    draft: tuple[object, ...] = (False,)
    if with_q or draft_temperature is not None or draft_vocabulary is not None:
        q = _probs_and_ids(draft_probs)
        draft = True, draft_logits, *q, draft_temperature, *maps_of(draft_vocabulary)
    thresholds = typical_threshold, typical_alpha
    inputs = (
        logits, *leading, tokens, *tree, cu_rows, slots, *passed, drawn, token_bitmask, *draft,
        rule_code, typical_threshold, typical_alpha, *asked,
    )  # fmt: skip
    outputs: tuple[object, ...] = out.tokens, out.num_accepted, out.status
    if tree or described or not (out.logprobs is out.num_emitted is out.finish is None):
        outputs += out.logprobs, out.num_emitted, out.finish, out.nodes if tree else None
        outputs += described
    launch(module, function, inputs, outputs, is_ours, enable_pdl, thresholds)
    return out


def _probs_and_ids(q: torch.Tensor | SparseProbs | None) -> tuple[object, object]:
    if not isinstance(q, SparseProbs):
        return q, None
    if q.ids is None or q.probs is None:
        raise TypeError("draft_probs must have both ids and probs, got None")
    return q.probs, q.ids


def _new_result(
    logits: torch.Tensor, drafts: torch.Tensor, is_tree: bool, logprobs: bool | Logprobs, cuts: bool
) -> VerifyResult:
    requests, nodes = expect_drafts("tokens" if is_tree else "draft_tokens", drafts, is_tree)
    tokens = logits.new_empty(requests, nodes, dtype=torch.int32)
    counts = tokens.new_empty(requests)
    fields = {"tokens": tokens, "num_accepted": counts, "status": torch.empty_like(counts)}
    if is_tree:
        fields["nodes"] = torch.empty_like(tokens)
    if logprobs:
        fields["logprobs"] = torch.empty_like(tokens, dtype=torch.float32)
    if isinstance(logprobs, Logprobs):
        fields |= new_fields(logprobs, tokens)
    if cuts:
        fields |= {"num_emitted": torch.empty_like(counts), "finish": torch.empty_like(counts)}
    if torch.compiler.is_compiling():
        return VerifyResult(**fields)
    result = object.__new__(VerifyResult)  # a frozen dataclass takes a microsecond to initialise
    vars(result).update(fields)
    return result
