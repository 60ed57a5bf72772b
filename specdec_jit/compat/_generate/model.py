"""A language model that is fed trees, and its KV cache."""

from typing import Any

import torch

from . import cache
from .architecture import FULL, SLIDING, Architecture
from .text import Text
from .tree import Shape, shape_of

# A mask over many new tokens grows with their square, so more than this are read on their own.
_MOST_MASKED = 256


class Model:
    """Between steps, column c of the cache holds column c of the text, up to each row's `held`.

    During a step, the rest of the text but its last token comes after that, and then the tree.
    Positions are cut off below `positions`, and a long prompt is read `chunk` tokens at a time.
    """

    def __init__(
        self,
        model: Any,
        parts: Architecture,
        text: Text,
        positions: int | None,
        given_cache: Any = None,
        chunk: int | None = None,
    ) -> None:
        self._model, self._parts, self._text = model, parts, text
        self._cache = cache.own_copy(given_cache, parts.config, len(text.ids))
        self._cache_argument = "cache" if "cache" in parts.arguments else "past_key_values"
        last = int(text.positions.max()) - 1  # the token in the last column is never fed
        self._last_position, self._chunk = min(last, (positions or last + 1) - 1), chunk
        self._last_id = parts.model.get_input_embeddings().weight.shape[0] - 1
        self._held = [self._cache.get_seq_length()] * len(text.ids)
        self._is_padded = not text.real.all()
        self._root: int | None = None  # its column, in a step that needs no mask of ours
        self._in_text = text.real[:, :0]  # the entries before the tree's that a row attends to
        self._columns = text.ids[:, :0]  # the column of the text that each entry stands for
        self._nodes = 0

    def feed(self, tokens: torch.Tensor, shape: Shape, nodes: range) -> torch.Tensor:
        """Return the logits of these next nodes. Node 0 begins a new tree."""
        if nodes.start == 0:
            self._begin_tree(shape)
        self._nodes = nodes.stop
        if self._root is None:
            return self._feed_masked(tokens, shape, nodes)
        first = self._root + nodes.start
        if nodes.start == 0 and (first := self._held[0]) < self._root:
            tokens = torch.cat([self._text.ids[:, first : self._root], tokens], 1)
        return self._feed_plainly(tokens, first, len(nodes))

    def keep(self, path: torch.Tensor, root: torch.Tensor) -> None:
        """The text has grown from its column `root` along `path`, which is padded with -1."""
        if self._nodes and self._root is not None:
            fed = self._root + self._nodes
            self._held = [min(fed, end - 1) for end in self._text.ends.tolist()]
        elif self._nodes:
            self._move(path, root)
        self._nodes = 0

    def hand_back(self, given_cache: Any, ends: torch.Tensor) -> None:
        """Leave the caller's cache as `generate` does: with all columns but the last.

        The texts had these `ends` before they were padded.
        """
        self._held = [min(own, n - 1) for own, n in zip(self._held, ends.tolist(), strict=True)]
        text, end = self._text, int(self._text.ends[0]) - 1
        if min(self._held) < end:
            self.feed(text.roots(), shape_of((), ends.device), range(1))
            self.keep(torch.zeros_like(ends[:, None]), text.ends - 1)
        cache.hand_back(self._cache, given_cache, end)

    def _begin_tree(self, shape: Shape) -> None:
        """Drop what is left of the last tree, and read a long prompt."""
        ends, start = self._text.ends.tolist(), max(self._held)
        root, is_even = min(ends) - 1, min(self._held) == start
        self._trim(min(*self._held, root), start)  # a criterion may have cut a text
        if is_even and root - start > min(self._chunk or _MOST_MASKED, _MOST_MASKED):
            for first in range(start, root, chunk := self._chunk or root):
                end = min(first + chunk, root)
                self._feed_plainly(self._text.ids[:, first:end], first, 1)
                self._trim(end, end)
            self._held = [root] * len(ends)
        fits = root + len(shape.paths) <= self._text.ids.shape[1] and start <= root
        self._root = root if shape.is_chain and is_even and max(ends) == root + 1 and fits else None

    def _feed_plainly(self, tokens: torch.Tensor, first: int, count: int) -> torch.Tensor:
        """These follow one another from the column `first`, so the model makes its own mask."""
        text, end = self._text, first + tokens.shape[1]
        mask = text.real[:, :end].to(self._parts.model.device) if self._is_padded else None
        return self._run(tokens, text.positions[:, first:end], mask, count)

    def _feed_masked(self, tokens: torch.Tensor, shape: Shape, level: range) -> torch.Tensor:
        text, count, nodes = self._text, len(level), level.stop
        columns = text.columns(text.ends - 1, 1) + shape.depths[level.start : nodes]
        mask = shape.mask[level.start : nodes, :nodes].expand(len(tokens), -1, -1)
        if level.start == 0:
            missing = self._missing()
            tokens = torch.cat([text.ids.gather(1, missing), tokens], 1)
            columns = torch.cat([missing, columns], 1)
            mask = torch.nn.functional.pad(mask, (0, 0, missing.shape[1], 0))
        self._columns = torch.cat([self._columns, columns], 1)
        # Each token sees the text before it, and padding sees itself so that its softmax is sound.
        width = self._in_text.shape[1]
        own = torch.arange(width + nodes - tokens.shape[1], width + nodes, device=mask.device)
        before = torch.arange(width, device=mask.device) - own[:, None]
        mask = torch.cat([self._in_text[:, None] & (before < 0) | (before == 0), mask], 2)
        return self._run(tokens, self._positions(columns), self._for_layers(mask, columns), count)

    def _missing(self) -> torch.Tensor:
        """Return the columns of each text that the cache lacks, but for its last."""
        text, start = self._text, max(self._held)
        held = text.ends.new_tensor(self._held)
        columns = text.columns(held, int((text.ends - 1 - held).max()))
        is_missing = columns < text.ends[:, None] - 1
        columns = columns.where(is_missing, 0)
        self._columns = text.columns(torch.zeros_like(held), start)
        is_held = self._columns < held[:, None]
        self._in_text = torch.cat(
            [text.real[:, :start] & is_held, text.real.gather(1, columns) & is_missing], 1
        )
        return columns

    def _move(self, path: torch.Tensor, root: torch.Tensor) -> None:
        """Bring the entries that are kept to their columns."""
        seen = ((path >= 0) & (path < self._nodes)).sum(1)
        held = torch.minimum(root + seen, self._text.ends - 1)
        old, first, start = held.new_tensor(self._held)[:, None], min(self._held), max(self._held)
        self._held = held.tolist()
        end = max(self._held)
        columns = torch.arange(first, end, device=path.device).expand(len(path), -1)
        depths = (columns - root[:, None]).clamp(0, path.shape[1] - 1)
        in_tree = self._in_text.shape[1] + path.gather(1, depths).clamp(0, self._nodes - 1)
        in_rest = start + columns - old
        sources = columns.where(columns < old, in_rest.where(columns < root[:, None], in_tree))
        is_moved = bool(((sources != columns) & (columns < held[:, None])).any())
        for layer in self._cache.layers if is_moved else ():
            for entries in (layer.keys, layer.values) if layer.is_initialized else ():
                index = (sources - layer.first).to(entries.device)[:, None, :, None]
                moved = entries.take_along_dim(index, 2)
                entries[:, :, first - layer.first : end - layer.first] = moved

    def _trim(self, shortest: int, end: int) -> None:
        for layer in self._cache.layers:
            layer.trim(shortest, end)

    def _positions(self, columns: torch.Tensor) -> torch.Tensor:
        return self._text.positions.gather(1, columns.clamp(max=self._text.ids.shape[1] - 1))

    def _for_layers(self, mask: torch.Tensor, columns: torch.Tensor) -> Any:
        """A model with two kinds of attention takes a mask for each, and applies it as it is."""
        masks = dict.fromkeys(self._parts.attentions, mask)
        if SLIDING in masks and mask.shape[2] > self._parts.window:
            distances = columns[:, :, None] - self._columns[:, None]
            first = max(layer.first for layer in self._cache.layers) if self._cache.layers else 0
            masks[SLIDING] = (mask & (distances < self._parts.window))[..., first:]
        elif mask.all():
            return None  # which lets attention take its fastest kernel
        else:
            masks = {FULL: mask}
        model = self._parts.model
        biases = {
            kind: (~own[:, None]).to(model.device, model.dtype) * torch.finfo(model.dtype).min
            for kind, own in masks.items()
        }
        return biases if len(biases) > 1 else biases.popitem()[1]

    def _run(self, tokens: torch.Tensor, positions: torch.Tensor, mask: Any, count: int) -> Any:
        device = self._parts.model.device
        # Clamping touches only unused nodes, nodes past the length limit, and a drafter's guesses.
        logits = self._model(
            input_ids=tokens.clamp(0, self._last_id).to(device),
            position_ids=positions.clamp(max=self._last_position).to(device),
            attention_mask=mask,
            use_cache=True,
            return_dict=True,
            **{self._cache_argument: self._cache},
            **({"logits_to_keep": count} if "logits_to_keep" in self._parts.arguments else {}),
        ).logits
        logits = logits[:, -count:].to(tokens.device)
        return logits.float() if logits.dtype == torch.float64 else logits
