"""A language model that is fed trees, and its KV cache."""

from typing import Any

import torch

from . import cache
from .architecture import FULL, SLIDING, Architecture
from .text import Text


class Model:
    """Between steps, column c of the cache holds column c of the text, up to each row's `held`.

    During a step, the rest of the text but its last token comes after that, and then the tree.
    """

    def __init__(
        self,
        model: Any,
        parts: Architecture,
        text: Text,
        last_position: int,
        given_cache: Any = None,
    ) -> None:
        self._model, self._parts, self._text = model, parts, text
        self._cache = cache.own_copy(given_cache, len(text.ids))
        self._cache_argument = "cache" if "cache" in parts.arguments else "past_key_values"
        self._last_position = last_position
        self._last_id = parts.model.get_input_embeddings().weight.shape[0] - 1
        self._held = torch.full_like(text.ends, self._cache.get_seq_length())
        self._in_text = text.real[:, :0]  # the entries before the tree's that a row attends to
        self._columns = text.ids[:, :0]  # the column of the text that each entry stands for
        self._nodes = 0

    def feed(self, tokens: torch.Tensor, depths: torch.Tensor, sees: torch.Tensor) -> torch.Tensor:
        """Return the logits of the next M nodes, which see the text and what `sees` [M, N] says.

        If N is M, they begin a new tree.
        """
        text, (count, nodes) = self._text, sees.shape
        columns = text.columns(text.ends - 1, 1) + depths
        mask = sees.expand(len(tokens), -1, -1)
        if count == nodes:
            missing = self._begin_tree()
            tokens = torch.cat([text.ids.gather(1, missing), tokens], 1)
            columns = torch.cat([missing, columns], 1)
            mask = torch.nn.functional.pad(mask, (0, 0, missing.shape[1], 0))
        self._columns = torch.cat([self._columns, columns], 1)
        # Each token sees the text before it, and padding sees itself so that its softmax is sound.
        width = self._in_text.shape[1]
        own = torch.arange(width + nodes - tokens.shape[1], width + nodes, device=mask.device)
        before = torch.arange(width, device=mask.device) - own[:, None]
        mask = torch.cat([self._in_text[:, None] & (before < 0) | (before == 0), mask], 2)
        self._nodes = nodes
        return self._run(tokens, self._positions(columns), self._for_layers(mask, columns), count)

    def keep(self, path: torch.Tensor, root: torch.Tensor) -> None:
        """The text has grown from its column `root` along `path`, which is padded with -1."""
        if self._nodes == 0:
            return
        seen = ((path >= 0) & (path < self._nodes)).sum(1)
        held = torch.minimum(root + seen, self._text.ends - 1)
        first, end = int(self._held.min()), int(held.max())
        columns = torch.arange(first, end, device=path.device).expand(len(path), -1)
        depths = (columns - root[:, None]).clamp(0, path.shape[1] - 1)
        in_tree = self._in_text.shape[1] + path.gather(1, depths).clamp(0, self._nodes - 1)
        in_rest = self._held.max() + columns - self._held[:, None]
        sources = columns.where(
            columns < self._held[:, None], in_rest.where(columns < root[:, None], in_tree)
        )
        is_moved = bool(((sources != columns) & (columns < held[:, None])).any())
        for layer in self._cache.layers if is_moved else ():
            for entries in (layer.keys, layer.values):
                index = sources.to(entries.device)[:, None, :, None]
                entries[:, :, first:end] = entries.take_along_dim(index, 2)
        self._held, self._nodes = held, 0

    def hand_back(self, given_cache: Any, ends: torch.Tensor) -> None:
        """Leave the caller's cache as `generate` does: with all columns but the last.

        The texts had these `ends` before they were padded.
        """
        self._held, end = torch.minimum(self._held, ends - 1), int(self._text.ends[0]) - 1
        if (self._held < end).any():
            root = torch.zeros_like(ends[:1])
            self.feed(self._text.roots(), root, root[None] == 0)
            self.keep(root.expand(len(ends), 1), self._text.ends - 1)
        cache.hand_back(self._cache, given_cache, end)

    def _begin_tree(self) -> torch.Tensor:
        """Drop what is left of the last tree, and return the text's columns that are missing."""
        text, start = self._text, int(self._held.max())
        if surplus := self._cache.get_seq_length() - start:
            self._cache.crop(-surplus)
        columns = text.columns(self._held, int((text.ends - 1 - self._held).max()))
        is_missing = columns < text.ends[:, None] - 1
        columns = columns.where(is_missing, 0)
        self._columns = text.columns(torch.zeros_like(self._held), start)
        is_held = self._columns < self._held[:, None]
        self._in_text = torch.cat(
            [text.real[:, :start] & is_held, text.real.gather(1, columns) & is_missing], 1
        )
        return columns

    def _positions(self, columns: torch.Tensor) -> torch.Tensor:
        return self._text.positions.gather(1, columns.clamp(max=self._text.ids.shape[1] - 1))

    def _for_layers(self, mask: torch.Tensor, columns: torch.Tensor) -> Any:
        """A model with two kinds of attention takes a mask for each, and applies it as it is."""
        masks = dict.fromkeys(self._parts.attentions, mask)
        if SLIDING in masks and mask.shape[2] > self._parts.window:
            distances = columns[:, :, None] - self._columns[:, None]
            masks[SLIDING] = mask & (distances < self._parts.window)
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
        return logits[:, -count:].to(tokens.device)
