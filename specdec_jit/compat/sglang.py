"""SGLang's tree verification, from `sglang.kernels.ops.speculative`. The spelling is theirs."""

import torch

from .._ops.from_probs import Candidates, verify_picks, verify_with_coins

__all__ = ["tree_speculative_sampling_target_only", "verify_tree_greedy"]


def verify_tree_greedy(
    predicts: torch.Tensor,
    accept_index: torch.Tensor,
    accept_token_num: torch.Tensor,
    candidates: torch.Tensor,
    retrive_index: torch.Tensor,
    retrive_next_token: torch.Tensor,
    retrive_next_sibling: torch.Tensor,
    target_predict: torch.Tensor,
) -> None:
    """From each root, keep stepping to the first child that holds the target's pick.

    Args:
        predicts: int32 [B * N] or [B, N]. Each visited row receives the token that follows it.
        accept_index: int32 [B, S]. Receives the visited rows, so at most S - 1 drafts stand. In
            both tensors, other cells are left alone.
        accept_token_num: int32 [B]. Receives the number of accepted drafts.
        candidates: [B, N], with the root in column 0.
        retrive_index: [B, N]. Its values are not read: node n of request b is row b * N + n.
        retrive_next_token, retrive_next_sibling: [B, N]. Each node's first child and next sibling,
            or -1. A link to a node that the walk has met before counts as -1.
        target_predict: [B, N]. The target's token after each node.
    """
    out = predicts, accept_index, accept_token_num
    links = retrive_index, retrive_next_token, retrive_next_sibling
    verify_picks(Candidates(*out, candidates, True, *links), target_predict)


def tree_speculative_sampling_target_only(
    predicts: torch.Tensor,
    accept_index: torch.Tensor,
    accept_token_num: torch.Tensor,
    candidates: torch.Tensor,
    retrive_index: torch.Tensor,
    retrive_next_token: torch.Tensor,
    retrive_next_sibling: torch.Tensor,
    uniform_samples: torch.Tensor,
    uniform_samples_for_final_sampling: torch.Tensor,
    target_probs: torch.Tensor,
    draft_probs: torch.Tensor,
    threshold_single: float = 1.0,
    threshold_acc: float = 1.0,
    deterministic: bool = True,
) -> None:
    """Verify fixed trees against probabilities. The first seven are as in `verify_tree_greedy`.

    Args:
        uniform_samples: [B, N]. The coin that a node's children share.
        uniform_samples_for_final_sampling: [B]. Chooses the last token, by running sum in id order.
        target_probs: float32 [B, N, V].
        draft_probs: the same shape. Receives each rejected child's probability, and is not read.
        threshold_single: a child at least this likely stands. Below 1, this is lossy.
        threshold_acc: divides the children's probabilities. Below 1, this is lossy.
        deterministic: no effect, as results always are.
    """
    out = predicts, accept_index, accept_token_num
    links = retrive_index, retrive_next_token, retrive_next_sibling
    verify_with_coins(
        Candidates(*out, candidates, True, *links),
        uniform_samples=uniform_samples,
        uniform_samples_for_final_sampling=uniform_samples_for_final_sampling,
        target_probs=target_probs,
        rejected_probs=draft_probs,
        threshold_single=threshold_single,
        threshold_acc=threshold_acc,
    )
