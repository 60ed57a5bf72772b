"""A draft head whose rows are divided among the ranks."""

from typing import Any

import torch
import torch.distributed as dist

from .._launch import abi
from .._launch.export import Export
from .._ops import head as unsharded
from .._types.logits import SparseLogits
from .._types.probs import USUAL_KEEP
from .shard import Shard, all_gather, is_dtensor

_MERGE = Export("head", "merge_findings")
_FINDING_WORDS, _LEAST_RESCORED = abi.constant("kFindingBytes") // 4, abi.constant("kLeastRescored")


class DraftHead(unsharded.DraftHead):
    """`specdec_jit.DraftHead` for a head that tensor parallelism has divided by token.

    Each rank screens its own slice, and one all-gather of 768 bytes a row combines their best
    tokens. Every rank then has the list of the unsharded head. All ranks of the group make it, call
    it and refresh it together.

    Args:
        local_weight: [width, K]. Rank r holds the tokens from `r * width` on, and the last slices
            may be short, as `torch.chunk` makes them. It may instead be a `DTensor` that is sharded
            by row.
        bias: this rank's slice of it, or a `DTensor`.
        vocabulary_size: leaves out the rows from this id on, which only pad the last slices.
        group: the ranks that share the vocabulary; by default the world, or those of the `DTensor`.
    """

    def __init__(
        self,
        local_weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        scale: float = 1.0,
        softcap: float | None = None,
        vocabulary_size: int | None = None,
        group: "dist.ProcessGroup | None" = None,
    ) -> None:
        self._keep_weights("local_weight", _local(local_weight), _local(bias), scale, softcap)
        shard = Shard("local_weight", local_weight.T, group, vocabulary_size)
        self._group, self._first_token = shard.group, shard.rank * shard.width
        self._make_copy(shard.real_width, shard.size)

    def __call__(
        self,
        hidden_states: torch.Tensor,
        keep: int = USUAL_KEEP,
        *,
        enable_pdl: bool | None = False,
    ) -> SparseLogits:
        """Every rank passes the same hidden states."""
        states, lists = self._rows_of(hidden_states, keep)
        shape = states.shape[0], max(lists["keep"], _LEAST_RESCORED), _FINDING_WORDS
        found = states.new_empty(shape, dtype=torch.int32)
        if self._size:
            own = {"keep": lists["keep"], "first_token": self._first_token}
            self._apply(states, own | {"out_findings": found}, enable_pdl)
        else:
            found.fill_(-1)
        _MERGE.launch({"findings": all_gather(found, self._group)} | lists, writes_ours=True)
        return SparseLogits(lists["out_ids"], lists["out_logits"])

    def _total(self, own: torch.Tensor) -> torch.Tensor:
        return all_gather(own, self._group).sum(0)


def _local(tensor: Any) -> Any:
    return tensor.to_local() if is_dtensor(tensor) else tensor
