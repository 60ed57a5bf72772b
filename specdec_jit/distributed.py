"""Verification, sampling and drafting on logits that are sharded by tensor parallelism.

Every rank of the group makes the same call, with its own slice of the vocabulary and otherwise
equal arguments. Each gets the whole result, with the tokens of the unsharded call.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from ._launch.gate import expect_main, expect_tensor
from ._ops import propose as proposing
from ._ops import sample as unsharded
from ._ops import verify
from ._ops.seeds import draw_seed, is_greedy
from ._sharded.batch import Batch, options_of
from ._sharded.head import DraftHead
from ._sharded.shard import Shard, all_gather
from ._types.logits import SparseLogits
from ._types.result import VerifyResult
from ._types.sampling import Ints, Sampling, settings_of

__all__ = ["DraftHead", "propose", "sample", "verify_chain", "verify_tree"]


def verify_chain(
    local_logits: torch.Tensor,
    draft_tokens: torch.Tensor,
    draft_logits: torch.Tensor | None = None,
    *,
    group: "dist.ProcessGroup | None" = None,
    vocabulary_size: int | None = None,
    **options: Any,
) -> VerifyResult:
    """`specdec_jit.verify_chain`, in at most three collectives and with no wait for the GPU.

    Args:
        local_logits: [B, K+1, width], or [rows, width] with `cu_rows`. Rank r holds the tokens from
            `r * width` on, and the last slices may be short, as `torch.chunk` makes them. It may
            instead be a `DTensor` that is sharded on its last dimension.
        draft_logits: whole rows, or a `DTensor`, or this rank's slice if they are about as wide
            as `local_logits` and there is no `draft_vocabulary`. The same goes for a tensor of
            `draft_probs`.
        group: the ranks that share the vocabulary; by default the world, or those of the `DTensor`.
        vocabulary_size: leaves out the columns from this id on, which only pad the last shards.
        options: the other keywords of the unsharded call. Ids and `token_bitmask` are always those
            of the whole vocabulary.

    Raises:
        ValueError, TypeError: for a bad argument, before any collective.
    """
    shard = Shard("local_logits", local_logits, group, vocabulary_size)
    settings, rest = options_of(verify.verify_chain, options | {"draft_logits": draft_logits})
    if rest.get("tuner") is not None:
        raise ValueError(
            "tuner needs whole rows on every rank, so gather them for the unsharded call"
        )
    return Batch(shard, {"draft_tokens": draft_tokens}, settings, rest).verify()


def verify_tree(
    local_logits: torch.Tensor,
    tokens: torch.Tensor,
    parents: torch.Tensor,
    draft_logits: torch.Tensor | None = None,
    *,
    group: "dist.ProcessGroup | None" = None,
    vocabulary_size: int | None = None,
    **options: Any,
) -> VerifyResult:
    """`specdec_jit.verify_tree`, with the further arguments of `verify_chain` above."""
    shard = Shard("local_logits", local_logits, group, vocabulary_size)
    settings, rest = options_of(verify.verify_tree, options | {"draft_logits": draft_logits})
    with_q = draft_logits is not None or rest.get("draft_probs") is not None
    tree = verify.tree_fields(tokens, parents, rest.pop("drafting", None), with_q)
    return Batch(shard, tree, settings, rest).verify()


def sample(
    local_logits: torch.Tensor,
    *,
    group: "dist.ProcessGroup | None" = None,
    vocabulary_size: int | None = None,
    **options: Any,
) -> torch.Tensor:
    """`specdec_jit.sample` from [B, width], with the further arguments of `verify_chain` above."""
    shard = Shard("local_logits", local_logits, group, vocabulary_size)
    if shard.rows.dim() != 2:
        raise ValueError(f"local_logits must have shape [B, width], got {list(shard.rows.shape)}")
    shard.rows = shard.rows.unsqueeze(1)
    settings, rest = options_of(unsharded.sample, options)
    if (mask := rest.get("token_bitmask")) is not None:
        rest["token_bitmask"] = expect_tensor("token_bitmask", mask).unsqueeze(min(mask.dim(), 1))
    no_drafts = shard.rows.new_empty(len(shard.rows), 0, dtype=torch.int32)
    settings.pop("max_tokens", None)
    return Batch(shard, {"draft_tokens": no_drafts}, settings, rest).verify().tokens[:, 0]


def propose(
    local_logits: torch.Tensor | SparseLogits,
    node: Ints,
    *,
    sampling: Sampling,
    group: "dist.ProcessGroup | None" = None,
    vocabulary_size: int | None = None,
    generator: torch.Generator | None = None,
    **options: Any,
) -> tuple[torch.Tensor, Any]:
    """`specdec_jit.propose` from [B, width] or [B, M, width], in at most two all-gathers.

    Every rank gets the same drafts and the whole q. The further arguments are those of
    `verify_chain` above, for the drafter's vocabulary. A `SparseLogits`, as every rank gets it from
    a `DraftHead`, needs no gathering.
    """
    settings, rows = settings_of(sampling), local_logits
    if isinstance(rows, SparseLogits):
        beside = expect_main("local_logits", rows.logits)
    else:
        shard = Shard("local_logits", rows, group, vocabulary_size)
        group, rows = shard.group, (beside := shard.whole_rows())
    if sampling is not None and settings.get("seed") is None and not is_greedy(settings):
        # Every rank draws a seed, so that equal generators stay equal, and all use the first.
        own = beside.new_zeros(1, dtype=torch.int64) + draw_seed(generator, beside)
        seed, generator = all_gather(own, group)[0, 0], None
        sampling = replace(sampling, seed=seed, offset=settings.get("offset", 0))
    return proposing.propose(rows, node, sampling=sampling, generator=generator, **options)
