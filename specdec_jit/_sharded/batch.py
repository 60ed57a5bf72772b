"""A batch whose logits are sharded by token, and which the ranks verify in shares of requests."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch

from .._launch import abi
from .._launch.export import Export, Fields
from .._launch.gate import expect_tensor, number
from .._ops.drawn import restored_drafts
from .._ops.seeds import complete_seed, is_greedy
from .._ops.verify import VERIFY, run_verification
from .._types.probs import DenseProbs, SparseProbs
from .._types.result import VerifyResult
from .._types.sampling import PENALTIES, settings_of
from .shard import Shard, is_dtensor

_GREEDY, _RAGGED = Export("shards", "verify_greedy"), Export("shards", "ragged_shares")
_NODE_BYTES = abi.constant("kNodeBytes")
# With one dimension, each of these serves all requests.
_LISTS = ("stop_tokens", "bias_ids", "bias_values", "parents")

# The settings that can change a greedy request's token, and their values when they are off.
_EDITS = {**PENALTIES, "min_tokens": 0, "bias_ids": None}


@functools.cache
def _keywords_of(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def options_of(
    unsharded: Callable[..., Any], given: dict[str, Any]
) -> tuple[Fields, dict[str, Any]]:
    """Divide the keywords of a call into its settings and the rest."""
    if unknown := given.keys() - _keywords_of(unsharded):
        raise TypeError(f"{unsharded.__name__} got an unexpected keyword argument {min(unknown)!r}")
    rest = dict(given)
    shorthand = {name: rest.pop(name) for name in abi.SETTINGS if name in given}
    return settings_of(rest.pop("sampling", None), **shorthand), rest


class Batch:
    """Making one checks the call as the unsharded one would, and runs no collective."""

    def __init__(
        self, shard: Shard, drafts: Fields, settings: Fields, options: dict[str, Any]
    ) -> None:
        self._shard, self._drafts, self._settings = shard, drafts, settings
        # Every rank draws, so that equal generators stay equal.
        complete_seed(settings, options.pop("generator", None), shard.rows)
        settings.setdefault("offset", 0)  # for a seed that was drawn
        self._q_shards: dict[str, Shard] = {}
        for name in ("draft_logits", "draft_probs"):
            q = options.get(name)
            may_be_slices = is_dtensor(q) or options.get("draft_vocabulary") is None
            if may_be_slices and (slices := shard.slices_of_q(name, q)):
                self._q_shards[name] = slices
        stand_ins = {name: q.stand_in() for name, q in self._q_shards.items()}
        self._options: dict[str, Any] = options | stand_ins
        # Each rank has a copy of q, so each has to compare the drafts of the whole batch with it.
        self._q_with_drafts = None
        if isinstance(q, (SparseProbs, DenseProbs)) and q.drawn is not None:
            self._q_with_drafts, self._options["draft_probs"] = q, q._replace(drawn=None)
        self._out = self._options["out"] = self._run_whole(VERIFY, only_checks=True)

        self._requests, self._nodes = self._out.tokens.shape
        self._share = share = -(-self._requests // shard.ranks)
        self._counts = [max(min(share, self._requests - r * share), 0) for r in range(shard.ranks)]
        self._first = min(shard.rank * share, self._requests)
        self._own = slice(self._first, self._first + self._counts[shard.rank])

    def verify(self) -> VerifyResult:
        if self._requests == 0:
            return self._out
        if self._needs_only_best_tokens():
            bests = self._shard.best_tokens()
            scratch = bests.new_empty(self._requests, self._nodes, _NODE_BYTES, dtype=torch.uint8)
            width = self._shard.width
            return self._run_whole(_GREEDY, bests=bests, scratch=scratch, shard_width=width)
        if (q := self._q_with_drafts) is not None:
            layout = {name: self._options.get(name) for name in ("cu_rows", "slots")}
            self._drafts |= restored_drafts(self._shard.stand_in(), self._drafts | layout, q)
        self._verify_in_shares()
        return self._out

    def _needs_only_best_tokens(self) -> bool:
        def is_off(value: Any, off: Any) -> bool:
            return value is None or (not isinstance(value, torch.Tensor) and number(value) == off)

        return (
            is_greedy(self._settings)
            and self._out.logprobs is None
            and self._options.get("token_bitmask") is None
            and all(is_off(self._settings.get(name), off) for name, off in _EDITS.items())
        )

    def _run_whole(self, export: Export, **further: Any) -> VerifyResult:
        fields = self._settings | self._drafts | further
        return run_verification(export, self._shard.stand_in(), fields, **self._options)

    def _verify_in_shares(self) -> None:
        """The fields of a share's result lie side by side, so that one collective gathers all."""
        fields = {
            name: field
            for name, field in vars(self._out).items()
            if field is not None and ("tokens" in self._drafts or name != "nodes")
        }
        widths = [math.prod(field.shape[1:]) for field in fields.values()]

        def fields_in(packed: torch.Tensor) -> dict[str, torch.Tensor]:
            parts = zip(fields.items(), packed.split(widths, 1), strict=True)
            return {n: p.view(f.dtype).view(len(packed), *f.shape[1:]) for (n, f), p in parts}

        own = self._out.tokens.new_empty(self._share, sum(widths))
        self._verify_own_share(VerifyResult(**fields_in(own[: self._counts[self._shard.rank]])))
        gathered = self._shard.gather(own).flatten(0, 1)[: self._requests]
        for name, field in fields_in(gathered).items():
            fields[name].detach().copy_(field)

    def _verify_own_share(self, out: VerifyResult) -> None:
        logits, by_row = self._own_rows()
        options: dict[str, Any] = self._options | by_row | {"out": out}
        options |= {name: self._own_q(q) for name, q in self._q_shards.items()}
        settings = self._settings
        if (slots := options.get("slots")) is not None:
            options["slots"] = self._of_own("slots", slots)
        else:
            settings = self._all_of_own(settings)
            for name in {"draft_logits", "draft_probs", "draft_temperature"} - set(self._q_shards):
                options[name] = self._of_own(name, options.get(name))
        fields = settings | self._all_of_own(self._drafts) | {"first_request": self._first}
        run_verification(VERIFY, logits, fields, **options)

    def _all_of_own(self, fields: Fields) -> Fields:
        return {name: self._of_own(name, value) for name, value in fields.items()}

    def _of_own(self, name: str, value: Any) -> Any:
        """This rank's part of what has an entry for each request. The rest serves all requests."""
        if isinstance(value, (SparseProbs, DenseProbs)):
            return type(value)(*(self._of_own(name, lists) for lists in value))
        if not hasattr(value, "shape") or len(value.shape) <= (name in _LISTS):
            return value
        return expect_tensor(name, value)[self._own] if torch.is_tensor(value) else value[self._own]

    def _own_rows(self) -> tuple[torch.Tensor, dict[str, Any]]:
        """Return the whole rows of this rank's requests, and the options that go by row."""
        shard, rows = self._shard, self._shard.rows
        cu_rows, mask = self._options.get("cu_rows"), self._options.get("token_bitmask")
        if cu_rows is None:
            return shard.exchange(rows, self._counts), {"token_bitmask": self._of_own("mask", mask)}

        # Only the device knows how many rows a request has, so each is sent with room for all.
        sources = rows.new_empty(self._requests, self._nodes, dtype=torch.int64)
        starts = sources.new_empty(shard.ranks, self._share + 1)
        sizes = {"nodes": self._nodes, "share": self._share, "ranks": shard.ranks}
        given = {"cu_rows": cu_rows, "packed_rows": len(rows)}
        _RAGGED.launch(given | sizes | {"sources": sources, "starts": starts})
        if mask is not None:
            mask = _rows_at(expect_tensor("token_bitmask", mask), sources[self._own]).flatten(0, 1)
        logits = shard.exchange(_rows_at(rows, sources), self._counts).flatten(0, 1)
        own_starts = starts[shard.rank, : self._counts[shard.rank] + 1]
        return logits, {"cu_rows": own_starts, "token_bitmask": mask}

    def _own_q(self, q: Shard) -> torch.Tensor:
        if (slots := self._options.get("slots")) is None:
            return q.exchange(q.rows, self._counts)
        # The launch finds a request's rows by its slot, and flags a slot that does not exist.
        slots = expect_tensor("slots", slots).long().clamp(0, len(q.rows) - 1)
        own = q.exchange(_rows_at(q.rows, slots), self._counts)
        return own.new_empty(len(q.rows), *own.shape[1:]).index_copy_(0, slots[self._own], own)


def _rows_at(rows: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    shape = *places.shape, *rows.shape[1:]
    return (
        rows.index_select(0, places.flatten()).view(shape) if len(rows) else rows.new_empty(shape)
    )
