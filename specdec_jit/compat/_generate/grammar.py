"""Stands in for xgrammar's logits processor, which can follow only one token after another."""

from importlib import import_module
from typing import Any

import torch

from .tree import Drafts


class Grammar:
    """Its matchers stand at the end of each text, and visit the drafts from there."""

    def __init__(self, processor: Any, batch: int) -> None:
        xgrammar, grammars = import_module("xgrammar"), processor.compiled_grammars
        if len(grammars) not in (1, batch):
            raise ValueError(f"logits_processor has {len(grammars)} grammars for {batch} texts")
        self._matchers = list(map(xgrammar.GrammarMatcher, grammars * (batch // len(grammars))))
        self._words = -(-processor.full_vocab_size // 32)
        self._known: dict[tuple[int, ...], torch.Tensor] = {}  # by text and path

    @staticmethod
    def replaces(processor: Any) -> bool:
        return type(processor).__module__ == "xgrammar.contrib.hf"

    def bitmask(self, drafts: Drafts, nodes: range | None = None, size: int = 0) -> torch.Tensor:
        """[B, nodes, words] for `size` tokens or more. Tokens past the grammar's are allowed."""
        paths = [drafts.shape.paths[node] for node in nodes or range(len(drafts.shape.paths))]
        rows = [
            self._row(text, [tokens[node] for node in path])
            for text, tokens in enumerate(drafts.tokens.tolist())
            for path in paths
        ]
        mask = torch.stack(rows).view(len(self._matchers), len(paths), -1)
        return _widened(mask, size).to(drafts.tokens.device)

    @staticmethod
    def masked(logits: torch.Tensor, bitmask: torch.Tensor) -> torch.Tensor:
        size = logits.shape[-1]
        bits = _widened(bitmask, size)[..., None] >> torch.arange(32, device=logits.device) & 1
        return logits.masked_fill(bits.flatten(-2)[..., :size] == 0, -torch.inf)

    def accept(self, tokens: torch.Tensor) -> None:
        """`tokens` are a step's, padded with -1."""
        self._known.clear()
        for matcher, own in zip(self._matchers, tokens.tolist(), strict=True):
            _follow(matcher, own)

    def _row(self, text: int, path: list[int]) -> torch.Tensor:
        """After the grammar's end, or a draft that it forbids, every token is allowed."""
        if (key := (text, *path)) not in self._known:
            row = self._known[key] = torch.full((self._words,), -1, dtype=torch.int32, device="cpu")
            matcher = self._matchers[text]
            followed = _follow(matcher, path)
            if followed == len(path) and not matcher.is_terminated():
                matcher.fill_next_token_bitmask(row[None])
            matcher.rollback(followed)
        return self._known[key]


def _follow(matcher: Any, tokens: list[int]) -> int:
    """Return how many of the tokens the matcher has taken."""
    for count, token in enumerate(tokens):
        if token < 0 or matcher.is_terminated() or not matcher.accept_token(token):
            return count
    return len(tokens)


def _widened(bitmask: torch.Tensor, size: int) -> torch.Tensor:
    return torch.nn.functional.pad(
        bitmask, (0, max(-(-size // 32) - bitmask.shape[-1], 0)), value=-1
    )
