"""Prompt lookup: drafts what followed the last time that the text ended as it does now."""

from itertools import compress
from typing import Any

import torch

from .lengths import Costs, Length, learn_from
from .text import Text
from .tree import Drafts, shape_of

USUAL_NGRAM = 3
_LONGEST_MATCH = 16  # a longer one is hardly more reliable


class _Index:
    """One text's tokens, and for each of its n-grams the place after its latest occurrence."""

    def __init__(self, longest: int) -> None:
        self.ids: list[int] = []
        self._sizes, self._places = range(longest, 0, -1), dict[tuple[int, ...], int]()

    def extend(self, tokens: list[int]) -> None:
        for token in tokens:
            self._places |= {tuple(self.ids[-n:]): len(self.ids) for n in self._sizes}
            self.ids.append(token)

    def match(self) -> tuple[int, int]:
        """Return the place to copy from, and how many tokens before it match the end, or 0."""
        ids, places = self.ids, (self._places.get(tuple(self.ids[-n:])) for n in self._sizes)
        place, length = next(filter(None, places), 0), 0
        while length < min(place, _LONGEST_MATCH) and ids[place - 1 - length] == ids[-1 - length]:
            length += 1
        return place, length


class Lookup:
    """A `Drafter` of at most `most` drafts, which follow a match of up to `ngram` tokens."""

    def __init__(self, text: Text, most: int, ngram: int = USUAL_NGRAM) -> None:
        self._text, self._most = text, most
        self._lengths = [Length(Costs.on(text.ids.device)) for _ in text.ids]
        self._indices = [_Index(ngram) for _ in text.ids]
        self._read(torch.zeros_like(text.ends))

    def draft(self, budgets: list[int], settings: dict[str, Any]) -> Drafts:
        chains = list(map(self._chain, self._indices, self._lengths, budgets))
        nodes, ids = max(map(len, chains)), self._text.ids
        tokens = ids.new_tensor([chain + [-1] * (nodes - len(chain)) for chain in chains])
        return Drafts(shape_of((1,) * (nodes - 1), ids.device), tokens)

    def accept(self, path: torch.Tensor, root: torch.Tensor) -> None:
        self._read(root + 1)
        learn_from(self._lengths, path)

    def _chain(self, index: _Index, length: Length, budget: int) -> list[int]:
        """With the root. A copy that runs into its own start repeats itself."""
        (place, matched), chain = index.match(), index.ids[-1:]
        source = index.ids[place : place + self._most]
        most = min(self._most, budget - 1) if matched else 0

        def confidence(ahead: int) -> float:
            return 1 - 1 / (matched + len(chain) - 1 + ahead)

        while length.wants(most - (count := len(chain) - 1), confidence):
            length.add(confidence(0))
            chain.append(source[count % len(source)])
        return chain

    def _read(self, starts: torch.Tensor) -> None:
        text, spans = self._text, zip(starts.tolist(), self._text.ends.tolist(), strict=True)
        for index, ids, real, span in zip(self._indices, text.ids, text.real, spans, strict=True):
            index.extend(list(compress(ids[slice(*span)].tolist(), real[slice(*span)].tolist())))
