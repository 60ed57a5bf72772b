"""One rank's slice of the vocabulary, and the collectives that combine it with the others."""

import operator
from typing import Any

import torch
import torch.distributed as dist

from .._launch import abi
from .._launch.checks import MAX_VOCABULARY, expect_int
from .._launch.export import Export
from .._launch.gate import expect_logits, expect_main

_PACK = Export("shards", "pack_bests")
_BEST_WORDS = abi.constant("kShardBestBytes") // 8
_MOST_PADDING = 0.02  # as a share of a vocabulary


def is_dtensor(value: object) -> bool:
    return isinstance(value, torch.Tensor) and hasattr(value, "device_mesh")


def widths_of_ranks(group: Any, own: int) -> list[int]:
    """The hosts meet in their group's store, which neither waits for a GPU nor spoils a capture."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    if ranks == 1:
        return [own]
    group = group or dist.group.WORLD
    store = group.get_group_store()
    turn = store.add(f"specdec_jit/widths/turns/{rank}", 1)
    store.set(f"specdec_jit/widths/{turn}/{rank}", str(own))
    widths = store.multi_get([f"specdec_jit/widths/{turn}/{other}" for other in range(ranks)])
    # Every rank has come to this turn, so none still reads the last one.
    store.delete_key(f"specdec_jit/widths/{turn - 1}/{rank}")
    return list(map(int, widths))


class Shard:
    """Making one checks its arguments, and runs no collective.

    Attributes:
        rows: this rank's logits, as they were given.
        width: that of a full shard.
        real_width: how many of this rank's columns are no padding.
        size: of the whole vocabulary, without its padding.
        given_size: the caller's `vocabulary_size`, if there was one.
    """

    def __init__(
        self, name: str, logits: Any, group: Any, size: int | None, widths: list[int] | None = None
    ) -> None:
        whole = None
        if is_dtensor(logits):
            group, whole = _group_of(name, logits, group), logits.size(-1)
            logits = logits.to_local()
        self.rows = expect_logits(name, expect_main(name, logits)).detach()
        if self.rows.dim() < 2:
            raise ValueError(f"{name} must have rows of logits, got shape {list(logits.shape)}")
        if not isinstance(group, dist.ProcessGroup | None):
            raise TypeError(f"group must be a ProcessGroup of this rank's, got {group!r}")
        self.group, self.rank, self.ranks = group, dist.get_rank(group), dist.get_world_size(group)

        self.given_size = size = None if size is None else expect_int("vocabulary_size", size)
        widths = widths or self._widths(whole)
        self.width, most = max(widths), min(sum(widths), MAX_VOCABULARY)
        self.size = sum(widths) if size is None else size
        if not 1 <= self.size <= most:
            raise ValueError(
                f"vocabulary_size must be from 1 to {most}, the columns that {name} has on all"
                f" ranks together, got {self.size}"
            )
        real = self._chunks(self.size, self.width)
        if any(map(operator.lt, widths, real)):
            raise ValueError(
                f"{name} has {widths} columns on the ranks, but only the last slices may be short."
                " Divide it as torch.chunk does, or pad it and pass vocabulary_size."
            )
        self.real_width = real[self.rank]

    def _widths(self, whole: int | None) -> list[int]:
        """`whole` is a `DTensor`'s width. A plain slice says nothing about the other ranks'."""
        if whole is None:
            return widths_of_ranks(self.group, self.rows.size(-1))
        return self._chunks(whole, -(-whole // self.ranks))

    def _chunks(self, size: int, width: int) -> list[int]:
        """How many of `size` columns each rank has, if the first ones have `width` each."""
        return [max(min(width, size - r * width), 0) for r in range(self.ranks)]

    def slices_of_q(self, name: str, q: Any) -> "Shard | None":
        """Return None if the drafter's rows are whole. They are slices if they add up to a row."""
        if is_dtensor(q):
            return Shard(name, q, self.group, None)
        if not isinstance(q, torch.Tensor) or q.dim() == 0:
            return None
        widths = widths_of_ranks(self.group, q.size(-1))
        if self.ranks == 1 and widths != [self.width]:
            return None
        # Two models with one tokenizer differ only in their padding.
        if abs(max(widths) - self.width) <= self.width * _MOST_PADDING:
            size = self.given_size and min(self.given_size, sum(widths))
            return Shard(name, q, self.group, size, widths)
        is_nearer_to_a_row = widths[0] ** 2 >= self.size * min(self.width, self.size)
        if min(widths) == max(widths) and is_nearer_to_a_row:
            return None
        raise ValueError(
            f"{name} has {widths} columns on the ranks, so it is neither slices nor whole rows of"
            f" about {self.size} tokens. Pass slices as a DTensor, or whole rows of a smaller"
            " vocabulary with draft_vocabulary."
        )

    def whole_rows(self) -> torch.Tensor:
        """Gather all the rows on every rank."""
        return (
            self.gather(self._padded(self.rows).contiguous())
            .movedim(0, -2)
            .flatten(-2)[..., : self.size]
        )

    def _padded(self, rows: torch.Tensor) -> torch.Tensor:
        missing = self.width - rows.size(-1)
        return torch.nn.functional.pad(rows, (0, missing)) if missing else rows

    def stand_in(self) -> torch.Tensor:
        """A tensor like the whole logits that has no memory of that size, for checking a call."""
        return self.rows.new_empty(1).expand(*self.rows.shape[:-1], self.size)

    def exchange(self, rows: torch.Tensor, counts: list[int]) -> torch.Tensor:
        """Send each rank its count of these `rows`, in turn, and return this rank's own, whole."""
        rows, own = self._padded(rows), counts[self.rank]
        parts = rows.new_empty(self.ranks * own, *rows.shape[1:])
        dist.all_to_all_single(parts, rows.contiguous(), [own] * self.ranks, counts, self.group)
        return parts.unflatten(0, (self.ranks, own)).movedim(0, -2).flatten(-2)[..., : self.size]

    def best_tokens(self) -> torch.Tensor:
        """Return each row's best logit and its place from every rank, as `ShardBest` structs."""
        rows = self.rows[..., : self.real_width]
        if not self.real_width:
            rows = rows.new_full((*rows.shape[:-1], 1), -torch.inf)
        maxima, places = (found.flatten() for found in rows.max(-1))
        bests = places.new_empty(len(places), _BEST_WORDS)
        rows = rows if rows.dim() == 3 else rows[:, None]
        _PACK.launch({"logits": rows, "maxima": maxima, "places": places, "bests": bests})
        return self.gather(bests)

    def gather(self, own: torch.Tensor) -> torch.Tensor:
        return all_gather(own, self.group)


def all_gather(own: torch.Tensor, group: Any) -> torch.Tensor:
    """Stack a tensor from every rank."""
    ranks = dist.get_world_size(group)
    stacked = own.new_empty(ranks * len(own), *own.shape[1:])
    # Later releases of torch have renamed it, and warn about the old name.
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    gather(stacked, own, group)
    return stacked.unflatten(0, (ranks, len(own)))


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
