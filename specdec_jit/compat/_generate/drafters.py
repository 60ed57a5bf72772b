"""What a drafter has to do, and the one that runs a draft model. `lookup` has the other."""

import itertools
import operator
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch

from ..._ops.draft import draw_children
from ..._ops.propose import propose
from ..._ops.verify import drafting_code
from ..._types.sampling import Sampling
from ..._types.sparse import LONGEST_LIST, SparseProbs
from .grammar import Grammar
from .lengths import Length, learn_from
from .model import Model
from .text import Text
from .tree import Drafts, shape_of


class Drafter(Protocol):
    def draft(self, budgets: list[int], settings: dict[str, Any]) -> Drafts:
        """`budgets` has the tokens that each text may still get, and `settings` are the fields of
        the target's `Sampling`."""

    def accept(self, path: torch.Tensor, root: torch.Tensor) -> None:
        """As `Model.keep`."""


@dataclass(frozen=True)
class Drawing:
    """How a draft model's drafts are drawn. `widths` are the most that an adaptive chain gets.

    Sampled drafts come from lists of `keep` tokens, or with a `keep` of 0 from whole rows.
    """

    widths: tuple[int, ...]
    drafting: str | None
    temperature: float
    keep: int

    def __post_init__(self) -> None:
        if self.drafting is not None:
            drafting_code(self.drafting)
        if any(type(width) is not int or width < 1 for width in self.widths):
            raise ValueError(f"drafts must have widths of at least 1, got {self.widths}")
        if sum(itertools.accumulate(self.widths, operator.mul)) >= 1024:
            raise ValueError("drafts makes more than 1023 drafts a step")

    def samples(self) -> bool:
        return bool(self.drafting and self.temperature)

    def list_length(self) -> int:
        """0 if q is no list."""
        length = max((self.keep, *self.widths))
        return length if self.samples() and self.keep and length <= LONGEST_LIST else 0


class ModelDrafter:
    """`size` is that of the vocabulary that both models have. With `lengths`, chains adapt."""

    def __init__(
        self,
        model: Model,
        text: Text,
        size: int,
        drawing: Drawing,
        lengths: list[Length] | None = None,
        grammars: tuple[Grammar, ...] = (),
    ) -> None:
        self._model, self._text, self._size = model, text, size
        self._drawing, self._lengths, self._grammars = drawing, lengths, grammars

    def draft(self, budgets: list[int], settings: dict[str, Any]) -> Drafts:
        drawing, roots = self._drawing, self._text.roots()
        shape = shape_of(drawing.widths, roots.device)
        tokens = roots.repeat(1, len(shape.paths))
        drafts = Drafts(shape, tokens, None, drawing.drafting, drawing.temperature)
        if keep := drawing.list_length():
            drafts = replace(
                drafts, q=SparseProbs.empty(len(roots), len(shape.paths), keep, roots.device)
            )
        going = [True] * len(budgets)
        for depth, level in enumerate(shape.levels[:-1]):
            if self._lengths:
                each = zip(going, budgets, self._lengths, strict=True)
                most = len(shape.widths)
                going = [was and own.wants(min(most, n - 1) - depth) for was, n, own in each]
                if not any(going):
                    return _first_of_chain(drafts, depth)
            rows = self._rows_of(drafts, level)
            drafts = self._draw(drafts, depth, rows, settings)
            if self._lengths:
                tokens[:, depth + 1].masked_fill_(~tokens.new_tensor(going).bool(), -1)
                likeliest = (rows[:, 0].float() / (drawing.temperature or 1)).softmax(-1).amax(-1)
                rated = zip(self._lengths, likeliest.nan_to_num().tolist(), strict=True)
                for own, confidence in itertools.compress(rated, going):
                    own.add(confidence)
        return drafts

    def accept(self, path: torch.Tensor, root: torch.Tensor) -> None:
        self._model.keep(path, root)
        learn_from(self._lengths or [], path)

    def _rows_of(self, drafts: Drafts, level: range) -> torch.Tensor:
        shape, nodes = drafts.shape, slice(level.start, level.stop)
        seen = shape.mask[nodes, : level.stop]
        rows = self._model.feed(drafts.tokens[:, nodes], shape.depths[nodes], seen)
        rows = rows[..., : self._size]
        for grammar in self._grammars:
            rows = grammar.masked(rows, grammar.bitmask(drafts, level))
        return rows

    def _draw(
        self, drafts: Drafts, depth: int, rows: torch.Tensor, settings: dict[str, Any]
    ) -> Drafts:
        """Fill in the tokens of the next level. A dense q is made once its dtype is known."""
        drawing, shape, q = self._drawing, drafts.shape, drafts.q
        level, below, width = shape.levels[depth], shape.levels[depth + 1], shape.widths[depth]
        if isinstance(q, SparseProbs):
            own: dict[str, Any] = settings | {"temperature": drawing.temperature}
            children, _ = propose(
                *(rows, level.start),
                sampling=Sampling(**own),
                keep=q.ids.shape[2],
                out=q,
                children=width,
                drafting=drawing.drafting,
                draft_tokens=drafts.tokens,
                parents=shape.parents,
            )
        else:
            children = draw_children(
                *(rows, torch.tensor(level, device=rows.device), width),
                drafting=drawing.drafting,
                temperature=drawing.temperature,
                seed=settings["seed"],
                offset=settings["offset"],
            )
            if drawing.samples():
                q = rows.new_zeros(*drafts.tokens.shape, rows.shape[2]) if q is None else q
                q[:, level.start : level.stop] = rows
        drafts.tokens[:, below.start : below.stop] = children.flatten(1)
        return replace(drafts, q=q)


def _first_of_chain(drafts: Drafts, count: int) -> Drafts:
    nodes, q = slice(count + 1), drafts.q
    if isinstance(q, SparseProbs):
        q = SparseProbs(q.ids[:, nodes], q.probs[:, nodes])
    elif q is not None:
        q = q[:, nodes]
    shape = shape_of((1,) * count, drafts.tokens.device)
    return replace(drafts, shape=shape, tokens=drafts.tokens[:, nodes], q=q if count else None)
