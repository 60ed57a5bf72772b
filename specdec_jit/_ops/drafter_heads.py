"""Lets a drafter of any architecture use a `DraftHead` in place of its LM head.

The engine still gets whole rows, in which the tokens that were not listed are at -inf. So whatever
it does with them stays right, and a q that it keeps is the one that it has drawn from.

Under tensor parallelism each rank has a head of its own slice, and the ranks gather their lists.
Every decision here rests on what all ranks know, so that their collectives and drafts agree.
"""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from .._launch.export import Export, Pdl
from .._launch.gate import FLOATS
from .._types.logits import SparseLogits
from .._types.probs import LONGEST_LIST
from .head import MAX_HIDDEN_SIZE, DraftHead

_SPREAD = Export("head", "spread_lists")

# A smaller head is read sooner than our launches are done. With few tokens for each row of a batch,
# rescoring takes longer than the tensor cores save.
LEAST_BYTES, LEAST_TOKENS_A_ROW, TOKENS_FOR_ANY_BATCH = 48 << 20, 128, 1 << 16

_STEPS_BETWEEN_CHECKS, _WATCHED_ROWS = 8, 16


class Projection(NamedTuple):
    """One use of a drafter's LM head, as a port has read it from the engine."""

    states: Tensor
    weight: Tensor  # this rank's slice, which is as long as the others'
    size: int  # of the whole rows
    stock: Callable[[Tensor], Tensor]  # the engine's own code, for any states
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None
    rank: int = 0
    real: int | None = None  # how many rows of the slice are no padding, if `size` does not tell
    gather: Callable[[Tensor], Tensor] | None = None  # joins the ranks' tensors on dimension 0
    out: Tensor | None = None  # where the engine wants the rows
    is_final: bool = True  # The engine does not go on to scale them.


class _Slice(DraftHead):
    """This rank's head. It notices by itself that the weight has changed."""

    def __init__(self, use: Projection, keep: int) -> None:
        self._keep, self._first_token = keep, use.rank * len(use.weight)
        real = use.size - self._first_token if use.real is None else use.real
        size = min(max(real, 1), len(use.weight))
        self._keep_weights("the drafter's LM head", use.weight, use.bias, use.scale, use.softcap)
        self._watched = use.weight.detach()[: size : -(-size // _WATCHED_ROWS)].view(torch.uint8)
        self._seen, is_cuda = self._watched.clone(), use.weight.is_cuda
        self._has_changed = torch.zeros((), dtype=torch.bool, device="cpu", pin_memory=is_cuda)
        self._checked = torch.cuda.Event() if is_cuda else None
        self._make_copy(size, size)

    def lists(self, use: Projection) -> Tensor:
        """Return those of all ranks, as `Spread` in kernels_src/ops/head takes them."""
        own = use.states.new_empty(1, 2, len(use.states), self._keep, dtype=torch.int32)
        outputs = {"out_ids": own[0, 0], "out_logits": own[0, 1], "first_token": self._first_token}
        self._apply(use.states, outputs | {"keep": self._keep}, Pdl.START_EARLY)
        return own if use.gather is None else use.gather(own)

    def follow_weight(self) -> None:
        """Act on the last check, which has long been done, and begin the next."""
        if self._checked is not None:
            self._checked.synchronize()
        if self._has_changed:
            self._seen.copy_(self._watched)
            self.refresh()
        self._has_changed.copy_((self._watched != self._seen).any(), non_blocking=True)
        if self._checked is not None:
            self._checked.record()


class Heads:
    """A head is made at its first use, which is in the engine's warm-up."""

    def __init__(
        self,
        log: logging.Logger,
        keep: int,
        own_memory: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self._log, self._keep, self._own_memory = log, keep, own_memory
        self._made: dict[object, tuple[_Slice, torch.dtype] | None] = {}
        self._steps = 0
        self._last: tuple[int, torch.Size, Tensor] | None = None  # the rows, and their lists

    def rows(self, use: Projection) -> Tensor:
        """Return the drafter's logits."""
        self._last = None
        if (made := self._serving(use)) is None:
            return use.stock(use.states)
        head, dtype = made
        rows = _spread(lists := head.lists(use), use, dtype)
        if use.is_final:
            self._last = rows.data_ptr(), rows.shape, lists
        return rows

    def take_lists(self, rows: Tensor) -> SparseLogits | None:
        """If `rows` has just returned these, return their lists, which are quicker to draw from."""
        last, self._last = self._last, None
        return _joined(last[2]) if last and last[:2] == (rows.data_ptr(), rows.shape) else None

    def lists(self, use: Projection) -> SparseLogits | None:
        """Return None if the engine is to compute whole rows."""
        made = self._serving(use)
        return None if made is None else _joined(made[0].lists(use))

    def best_tokens(self, use: Projection) -> Tensor | None:
        """Return the argmax of each row, or None if the engine is to find it."""
        if (made := self._serving(use)) is None:
            return None
        ids, logits = made[0].lists(use)[..., 0].unbind(1)
        if len(ids) > 1:
            ids = ids.gather(0, logits.view(torch.float32).argmax(0, keepdim=True))
        return ids[0].clamp(min=0)

    def note_step(self) -> None:
        """A trainer may write new weights without the engine's knowledge, so we look for ourselves.

        That goes by steps and not by time, so that ranks with copies of one head act together.
        """
        self._steps += 1
        if self._steps % _STEPS_BETWEEN_CHECKS == 0:
            with torch.inference_mode():
                for head, _ in filter(None, self._made.values()):
                    head.follow_weight()

    def work(self) -> str:
        """What the plugin's log line says of them."""
        used = sum(head.nbytes for head, _ in filter(None, self._made.values()))
        return f", and drafts from a 2-bit copy of the LM head ({used / 2**20:.0f} MiB)" * (
            used > 0
        )

    def _serving(self, use: Projection) -> tuple[_Slice, torch.dtype] | None:
        if not _pays(use):
            return None
        key = use.weight.data_ptr(), use.size, use.scale, use.softcap, use.bias is None
        if key not in self._made:
            is_captured = use.weight.is_cuda and torch.cuda.is_current_stream_capturing()
            self._made[key] = None if is_captured else self._make(use)
        return self._made[key]

    def _make(self, use: Projection) -> tuple[_Slice, torch.dtype] | None:
        """A model may bend its logits in ways that the port cannot see, so they are compared."""
        with self._own_memory():
            head = _Slice(use, self._keep)
        generator = torch.Generator().manual_seed(0)
        states = torch.randn(use.states.shape, generator=generator, device="cpu").to(use.states)
        theirs, trial = use.stock(states), use._replace(states=states, out=None)
        lists = head.lists(trial)
        if theirs.shape == (len(states), use.size) and theirs.dtype in FLOATS:
            ours = _spread(lists, trial, theirs.dtype)
            is_listed = ours > -torch.inf
            if is_listed.any() and torch.allclose(
                ours[is_listed], theirs[is_listed], 0, 0.03 * ours[is_listed].abs().max().item()
            ):
                return head, theirs.dtype
        self._log.warning(
            "specdec_jit leaves the drafter's LM head to the engine, whose logits are not the "
            "product of that weight."
        )
        return None


def _pays(use: Projection) -> bool:
    weight, states = use.weight, use.states
    if not (
        weight.dtype in FLOATS and states.dtype in FLOATS and weight.dim() == states.dim() == 2
    ):
        return False
    tokens, width = weight.shape
    return (
        weight.nbytes >= LEAST_BYTES
        and weight.stride(1) == 1
        and width == states.shape[1] <= MAX_HIDDEN_SIZE
        and 0 < min(len(states) * LEAST_TOKENS_A_ROW, TOKENS_FOR_ANY_BATCH) <= tokens
        and use.scale > 0
    )


def _joined(lists: Tensor) -> SparseLogits:
    ids, logits = lists[..., : LONGEST_LIST // len(lists)].permute(1, 2, 0, 3).flatten(2)
    return SparseLogits(ids, logits.view(torch.float32))


def _spread(lists: Tensor, use: Projection, dtype: torch.dtype) -> Tensor:
    out, shape = use.out, (len(use.states), use.size)
    if out is None or (out.shape, out.dtype, out.stride(-1)) != (shape, dtype, 1):
        out = lists.new_empty(shape, dtype=dtype)
    _SPREAD.launch({"lists": lists, "out": out}, Pdl.START_EARLY, writes_ours=True)
    return out
