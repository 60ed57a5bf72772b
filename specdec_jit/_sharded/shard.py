"""One rank's slice of the vocabulary, and the collectives that combine it with the others."""

from typing import Any

import torch
import torch.distributed as dist

from .._launch import abi
from .._launch.checks import MAX_VOCABULARY, expect_int
from .._launch.export import Export
from .._launch.gate import expect_logits, expect_main

_PACK = Export("shards", "pack_bests")
_BEST_WORDS = abi.constant("kShardBestBytes") // 8


def is_dtensor(value: object) -> bool:
    return isinstance(value, torch.Tensor) and hasattr(value, "device_mesh")


class Shard:
    """Making one checks its arguments, and does not communicate.

    Attributes:
        rows: this rank's logits, as they were given.
        width: that of a full shard.
        size: of the whole vocabulary, without its padding.
    """

    def __init__(self, name: str, logits: Any, group: Any, size: int | None) -> None:
        whole = None
        if is_dtensor(logits):
            group, whole, logits = (
                _group_of(name, logits, group),
                logits.size(-1),
                logits.to_local(),
            )
        self.rows = expect_logits(name, expect_main(name, logits)).detach()
        if self.rows.dim() < 2:
            raise ValueError(f"{name} must have rows of logits, got shape {list(logits.shape)}")
        if not isinstance(group, dist.ProcessGroup | None):
            raise TypeError(f"group must be a ProcessGroup of this rank's, got {group!r}")
        self.group, self.rank, self.ranks = group, dist.get_rank(group), dist.get_world_size(group)

        own = self.rows.size(-1)
        size = None if size is None else expect_int("vocabulary_size", size)
        self.width = max(own, -(-(whole or size or 0) // self.ranks))
        most = min(whole or self.width * self.ranks, MAX_VOCABULARY)
        self.size = (whole or self.width * self.ranks) if size is None else size
        if not 1 <= self.size <= most:
            raise ValueError(f"vocabulary_size must be from 1 to {most}, got {self.size}")
        self._real = max(min(self.width, self.size - self.rank * self.width), 0)
        if own < self._real:
            raise ValueError(
                f"{name} has {own} columns, but a vocabulary_size of {self.size} gives this rank"
                f" {self._real} tokens"
            )

    def stand_in(self) -> torch.Tensor:
        """A tensor like the whole logits that has no memory of that size, for checking a call."""
        return self.rows.new_empty(1).expand(*self.rows.shape[:-1], self.size)

    def exchange(self, rows: torch.Tensor, counts: list[int]) -> torch.Tensor:
        """Send each rank its count of these `rows`, in turn, and return this rank's own, whole."""
        if rows.size(-1) < self.width:
            rows = torch.nn.functional.pad(rows, (0, self.width - rows.size(-1)))
        own = counts[self.rank]
        parts = rows.new_empty(self.ranks * own, *rows.shape[1:])
        dist.all_to_all_single(parts, rows.contiguous(), [own] * self.ranks, counts, self.group)
        return parts.unflatten(0, (self.ranks, own)).movedim(0, -2).flatten(-2)[..., : self.size]

    def best_tokens(self) -> torch.Tensor:
        """Return each row's best logit and its place from every rank, as `ShardBest` structs."""
        rows = self.rows[..., : self._real]
        if not self._real:
            rows = rows.new_full((*rows.shape[:-1], 1), -torch.inf)
        maxima, places = (found.flatten() for found in rows.max(-1))
        bests = places.new_empty(len(places), _BEST_WORDS)
        rows = rows if rows.dim() == 3 else rows[:, None]
        _PACK.launch({"logits": rows, "maxima": maxima, "places": places, "bests": bests})
        return self.gather(bests)

    def gather(self, own: torch.Tensor) -> torch.Tensor:
        """Stack a tensor from every rank."""
        stacked = own.new_empty(self.ranks * len(own), *own.shape[1:])
        # Later releases of torch have renamed it, and warn about the old name.
        all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        all_gather(stacked, own, self.group)
        return stacked.unflatten(0, (self.ranks, len(own)))


def _group_of(name: str, logits: Any, given: Any) -> Any:
    """The ranks along the one dimension of a `DTensor`'s mesh that divides it."""
    placements = logits.placements
    divided = [axis for axis, placement in enumerate(placements) if not placement.is_replicate()]
    if len(divided) != 1 or not any(map(placements[divided[0]].is_shard, (-1, logits.dim() - 1))):
        raise ValueError(
            f"{name} must be sharded once, on its last dimension, got the placements {placements}"
        )
    group = logits.device_mesh.get_group(divided[0])
    members = dist.get_process_group_ranks
    if isinstance(given, dist.ProcessGroup) and members(given) != members(group):
        raise ValueError(f"{name} is sharded over the ranks {members(group)}, not those of group")
    return given or group
