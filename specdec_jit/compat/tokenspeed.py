"""TokenSpeed's softmax and chain verification. `enable_pdl=None` means on where the GPU has it."""

import torch

from .._launch.checks import flag, scalar
from .._launch.export import adapter_pdl
from .._launch.gate import expect_main, expect_tensor
from .._ops.from_probs import Candidates, verify_picks, verify_with_coins
from .._ops.softmax import softmax as _softmax
from .._types.sampling import Floats

__all__ = ["chain_speculative_sampling_target_only", "softmax", "verify_chain_greedy"]


def softmax(
    logits: torch.Tensor, temperature: Floats | None = None, enable_pdl: bool | None = None
) -> torch.Tensor:
    """Return `softmax(logits / temperature)` in float32. A temperature of 0 gives a one-hot row."""
    if isinstance(temperature, torch.Tensor) and temperature.dim() > 1:
        temperature = expect_tensor("temperature", temperature).flatten()
    return _softmax(logits, temperature, adapter_pdl(enable_pdl))


def verify_chain_greedy(
    predicts: torch.Tensor,
    accept_index: torch.Tensor,
    accept_token_num: torch.Tensor,
    candidates: torch.Tensor,
    target_predict: torch.Tensor,
    batch_size: int,
    num_draft_tokens: int,
    enable_pdl: bool | None = None,
) -> None:
    """Accept each chain's drafts for as long as they are the target's picks.

    Args:
        predicts: int32 [B * N] or [B, N]. Each visited row receives the token that follows it.
        accept_index: int32 [B, N]. Receives the visited rows. In both tensors, other cells are
            left alone.
        accept_token_num: int32 [B]. Receives the number of accepted drafts.
        candidates: [B, N], with the root in column 0.
        target_predict: [B, N]. The target's token after each column.
        batch_size, num_draft_tokens: B and N.
    """
    candidates = expect_main("candidates", candidates)
    sizes = scalar("batch_size", batch_size), scalar("num_draft_tokens", num_draft_tokens)
    if candidates.shape != sizes:
        raise ValueError(
            f"candidates must have shape [batch_size, num_draft_tokens] = {list(sizes)},"
            f" got {list(candidates.shape)}"
        )
    chain = Candidates(predicts, accept_index, accept_token_num, candidates)
    verify_picks(chain, target_predict, enable_pdl)


def chain_speculative_sampling_target_only(
    predicts: torch.Tensor,
    accept_index: torch.Tensor,
    accept_token_num: torch.Tensor,
    candidates: torch.Tensor,
    uniform_samples: torch.Tensor,
    uniform_samples_for_final_sampling: torch.Tensor,
    target_probs: torch.Tensor,
    draft_probs: torch.Tensor | None = None,
    threshold_single: float = 1.0,
    threshold_acc: float = 1.0,
    deterministic: bool = True,
    enable_pdl: bool | None = None,
    *,
    use_draft_prob: bool = False,
    reject_draft_prob_threshold: float = 1.0,
) -> None:
    """Verify chains against probabilities. The first four are as in `verify_chain_greedy`.

    Args:
        uniform_samples: [B, N]. Coin i judges column i + 1.
        uniform_samples_for_final_sampling: [B]. Chooses the last token, by running sum in id order.
        target_probs: float32 [B, N, V].
        draft_probs: the same shape. With `use_draft_prob`, what the drafts were drawn from.
            Otherwise it is taken off the row of a rejection, and receives the rejected probability.
        threshold_single: a draft at least this likely stands. Below 1, this is lossy.
        threshold_acc: divides a draft's probability. Below 1, this is lossy.
        deterministic: no effect, as results always are.
        use_draft_prob: use the token rule instead, which has no thresholds.
        reject_draft_prob_threshold: at least 1. A larger draft probability means that nothing was
            proposed, and the token comes from the target's row.
    """
    limit = scalar("reject_draft_prob_threshold", reject_draft_prob_threshold)
    if not limit >= 1:
        raise ValueError(f"reject_draft_prob_threshold must be at least 1, got {limit}")
    uses_q = flag("use_draft_prob", use_draft_prob)
    verify_with_coins(
        Candidates(predicts, accept_index, accept_token_num, candidates),
        enable_pdl,
        uniform_samples=uniform_samples,
        uniform_samples_for_final_sampling=uniform_samples_for_final_sampling,
        target_probs=target_probs,
        q=draft_probs if uses_q else None,
        rejected_probs=None if uses_q else draft_probs,
        no_proposal=float(limit) if uses_q else None,
        threshold_single=threshold_single,
        threshold_acc=threshold_acc,
        inclusive=True,
        subtracts=True,
    )
