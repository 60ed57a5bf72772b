"""A batch whose logits are sharded by token, and which the ranks verify in shares of requests."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch

from .._gate import expect_tensor, number
from .._launch import launch
from .._ops.verify import Tree, run_verification
from .._result import VerifyResult
from .._sampling import PENALTIES, Settings, settings_of, unbound
from .._seeds import is_greedy, seed_unless_given
from .._sparse import SparseProbs
from .shard import Shard, is_dtensor

_NODE_BYTES = 56  # of a `Node` in rules/tree.h
_LISTS = ("stop_tokens", "bias_ids", "bias_values")  # with one dimension, one list serves all

# The settings that can change a greedy request's token, and their values when they are off.
_EDITS = {**PENALTIES, "min_tokens": 0, "bias_ids": None}


@functools.cache
def _keywords_of(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def options_of(unsharded: Callable[..., Any], given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Divide the keywords of a call into its `Settings` and the rest."""
    if unknown := given.keys() - _keywords_of(unsharded):
        raise TypeError(f"{unsharded.__name__} got an unexpected keyword argument {min(unknown)!r}")
    rest = dict(given)
    shorthand = {name: rest.pop(name) for name in given.keys() & Settings._fields}
    settings, _ = settings_of(rest.pop("sampling", None), **shorthand)
    return Settings(*settings), rest


class Batch:
    """Making one checks the call as the unsharded one would, and does not communicate."""

    def __init__(
        self, shard: Shard, tokens: torch.Tensor, tree: Tree, settings: Any, options: dict[str, Any]
    ) -> None:
        self._shard, self._tokens, self._tree = shard, tokens, tree
        # Every rank draws, so that equal generators stay equal.
        if (
            seed := seed_unless_given(settings, options.pop("generator", None), shard.rows)
        ) is None:
            seed = settings.seed
        self._settings = settings._replace(seed=seed)
        self._q_shards = {
            name: Shard(name, q, shard.group, None if is_dtensor(q) else shard.size)
            for name in ("draft_logits", "draft_probs")
            if self._is_sharded(q := options.get(name), options)
        }
        stand_ins = {name: q.stand_in() for name, q in self._q_shards.items()}
        self._options: dict[str, Any] = options | stand_ins
        self._out = self._options["out"] = self._run_whole("verify", "verify_share", None)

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
            return self._run_whole("shards", "verify_greedy", bests, scratch, self._shard.width)
        self._verify_in_shares()
        return self._out

    def _is_sharded(self, q: Any, options: dict[str, Any]) -> bool:
        if not isinstance(q, torch.Tensor) or is_dtensor(q):
            return is_dtensor(q)
        is_as_wide = q.shape[-1:] == self._shard.rows.shape[-1:]
        return is_as_wide and options.get("draft_vocabulary") is None

    def _needs_only_best_tokens(self) -> bool:
        def is_off(value: Any, off: Any) -> bool:
            return value is None or (not isinstance(value, torch.Tensor) and number(value) == off)

        return (
            is_greedy(self._settings)
            and self._out.logprobs is None
            and self._options.get("token_bitmask") is None
            and all(is_off(getattr(self._settings, name), off) for name, off in _EDITS.items())
        )

    def _run_whole(self, module: str, function: str, *leading: object) -> VerifyResult:
        return run_verification(
            function, self._shard.stand_in(), self._tokens, unbound(self._settings), self._tree,
            **self._options, module=module, leading=(*leading, bool(self._tree)),
        )  # fmt: skip

    def _verify_in_shares(self) -> None:
        """The fields of a share's result lie side by side, so that one collective gathers all."""
        fields = {
            name: field
            for name, field in vars(self._out).items()
            if field is not None and (self._tree or name != "nodes")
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
            settings = Settings(*map(self._of_own, Settings._fields, settings))
            for name in {"draft_logits", "draft_probs", "draft_temperature"} - set(self._q_shards):
                options[name] = self._of_own(name, options.get(name))
        tree: Any = self._tree and (self._of_own("parents", self._tree[0]), *self._tree[1:])
        run_verification(
            "verify_share", logits, self._of_own("tokens", self._tokens), unbound(settings), tree,
            **options, leading=(self._first, bool(tree)),
        )  # fmt: skip

    def _of_own(self, name: str, value: Any) -> Any:
        """This rank's part of what has an entry for each request. The rest serves all requests."""
        if isinstance(value, SparseProbs):
            return SparseProbs(*(self._of_own(name, lists) for lists in value))
        if not hasattr(value, "shape") or len(value.shape) <= (name in (*_LISTS, "parents")):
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
        inputs = cu_rows, len(rows), self._nodes, self._share, shard.ranks
        launch("shards", "ragged_shares", inputs, (sources, starts), True)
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
