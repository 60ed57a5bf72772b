"""What a drafter has to do, and the one that runs a draft model. `lookup` has the other."""

import itertools
import operator
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch

from ..._ops.draft import draw_children
from ..._ops.propose import propose
from ..._ops.verify import drafting_code
from ..._types.probs import LONGEST_LIST, USUAL_KEEP, DenseProbs, Probs, SparseProbs
from ..._types.sampling import Sampling
from ..._types.tuner import DraftTuner
from .chain import DraftChain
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
    is_tuned: bool = True

    def __post_init__(self) -> None:
        if self.drafting is not None:
            drafting_code(self.drafting)
        if any(type(width) is not int or width < 1 for width in self.widths):
            raise ValueError(f"drafts must have widths of at least 1, got {self.widths}")
        if sum(itertools.accumulate(self.widths, operator.mul)) >= 1024:
            raise ValueError("drafts makes more than 1023 drafts a step")

    def samples(self) -> bool:
        return bool(self.drafting and self.temperature)

    def in_lockstep(self) -> "Drawing":
        """A chain of the same depth. It is verified without its q, from which a tuner learns."""
        widths = (1,) * len(self.widths)
        return replace(self, widths=widths, keep=self.keep or USUAL_KEEP, is_tuned=False)

    def tuner(self, texts: int, device: torch.device) -> DraftTuner | None:
        is_tunable = self.is_tuned and self.samples() and self.keep and set(self.widths) == {1}
        return DraftTuner(len(self.widths), device, slots=texts) if is_tunable else None

    def store(self, texts: int, nodes: int, size: int, device: torch.device) -> Probs | None:
        """No draft is dropped for its token, so q need not remember them."""
        if not self.samples():
            return None
        length = max((self.keep, *self.widths))
        if self.keep and length <= LONGEST_LIST:
            return SparseProbs.empty(texts, nodes, length, device)._replace(drawn=None)
        return DenseProbs.empty(texts, nodes, size, device)._replace(drawn=None)


class ModelDrafter:
    """`size` is that of the vocabulary that both models have. With `lengths`, chains adapt."""

    def __init__(
        self,
        model: Model | DraftChain,
        text: Text,
        size: int,
        drawing: Drawing,
        lengths: list[Length] | None = None,
        grammars: tuple[Grammar, ...] = (),
        tuner: DraftTuner | None = None,
    ) -> None:
        self._model, self._text, self._size, self._tuner = model, text, size, tuner
        self._drawing, self._lengths, self._grammars = drawing, lengths, grammars

    def draft(self, budgets: list[int], settings: dict[str, Any]) -> Drafts:
        drawing, roots = self._drawing, self._text.roots()
        shape = shape_of(drawing.widths, roots.device)
        tokens = roots.repeat(1, len(shape.paths))
        q = drawing.store(len(roots), len(shape.paths), self._size, roots.device)
        drafts = Drafts(shape, tokens, q, drawing.drafting, self._tuner)
        going = [True] * len(budgets)
        for depth, level in enumerate(shape.levels[:-1]):
            if self._lengths:
                each = zip(going, budgets, self._lengths, strict=True)
                most = len(shape.widths)
                going = [was and own.wants(min(most, n - 1) - depth) for was, n, own in each]
                if not any(going):
                    return _first_of_chain(drafts, depth)
            rows = self._rows_of(drafts, level)
            self._draw(drafts, depth, rows, settings)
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
        rows = self._model.feed(drafts.tokens[:, level.start : level.stop], drafts.shape, level)
        rows = rows[..., : self._size]
        for grammar in self._grammars:
            rows = grammar.masked(rows, grammar.bitmask(drafts, level))
        return rows

    def _draw(
        self, drafts: Drafts, depth: int, rows: torch.Tensor, settings: dict[str, Any]
    ) -> None:
        """Fill in the tokens of the next level."""
        drawing, shape = self._drawing, drafts.shape
        level, below, width = shape.levels[depth], shape.levels[depth + 1], shape.widths[depth]
        if drafts.q is None:
            nodes = torch.tensor(level, device=rows.device)
            children = draw_children(rows, nodes, width, drafting=None)
        else:
            own: dict[str, Any] = settings | {"temperature": drawing.temperature}
            children, _ = propose(
                *(rows, level.start),
                sampling=Sampling(**own),
                out=drafts.q,
                children=width,
                drafting=drawing.drafting,
                draft_tokens=drafts.tokens,
                parents=shape.parents,
                tuner=drafts.tuner,
            )
        drafts.tokens[:, below.start : below.stop] = children.flatten(1)


def _first_of_chain(drafts: Drafts, count: int) -> Drafts:
    shape = shape_of((1,) * count, drafts.tokens.device)
    q = drafts.q_of_first(count + 1) if count else None
    return replace(drafts, shape=shape, tokens=drafts.tokens[:, : count + 1], q=q)
