"""A language model that is fed trees, and its KV cache."""

import inspect
from collections.abc import Container
from typing import Any

import torch
from transformers import DynamicCache

from .text import Text


class Model:
    """Between steps, column c of the cache holds column c of the text, up to each row's `held`.

    During a step, the rest of the text but its last token comes after that, and then the tree.
    """

    def __init__(self, name: str, model: Any, text: Text, last_position: int) -> None:
        accepted = inspect.signature(model.forward).parameters
        if problem := _problem_with(model, accepted, text.ids.shape[1]):
            raise ValueError(f"{name} is not supported by specdec_jit: {problem}")
        self._model, self._text, self._cache = model, text, DynamicCache()
        self._cache_argument = "cache" if "cache" in accepted else "past_key_values"
        self._trims_logits = "logits_to_keep" in accepted
        self._last_position = last_position
        self._last_id = model.get_input_embeddings().weight.shape[0] - 1
        self._held = torch.zeros_like(text.ends)
        self._in_text = text.real[:, :0]  # the columns before the tree's that a row attends to
        self._nodes = 0

    def feed(self, tokens: torch.Tensor, depths: torch.Tensor, sees: torch.Tensor) -> torch.Tensor:
        """Return the logits of the next M nodes, which see the text and what `sees` [M, N] says.

        If N is M, they begin a new tree.
        """
        text, (count, nodes) = self._text, sees.shape
        positions = self._positions(text.columns(text.ends - 1, 1) + depths)
        mask = sees.expand(len(tokens), -1, -1)
        if count == nodes:
            columns = self._begin_tree()
            tokens = torch.cat([text.ids.gather(1, columns), tokens], 1)
            positions = torch.cat([self._positions(columns), positions], 1)
            mask = torch.nn.functional.pad(mask, (0, 0, columns.shape[1], 0))
        # Each token sees the text before it, and padding sees itself so that its softmax is sound.
        width = self._in_text.shape[1]
        own = torch.arange(width + nodes - tokens.shape[1], width + nodes, device=mask.device)
        before = torch.arange(width, device=mask.device) - own[:, None]
        mask = torch.cat([self._in_text[:, None] & (before < 0) | (before == 0), mask], 2)
        self._nodes = nodes
        return self._run(tokens, positions, mask, count)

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
        for layer in self._cache.layers:
            for entries in (layer.keys, layer.values):
                index = sources.to(entries.device)[:, None, :, None]
                entries[:, :, first:end] = entries.take_along_dim(index, 2)
        self._held, self._nodes = held, 0

    def _begin_tree(self) -> torch.Tensor:
        """Drop what is left of the last tree, and return the text's columns that are missing."""
        text, start = self._text, int(self._held.max())
        if surplus := self._cache.get_seq_length() - start:
            self._cache.crop(-surplus)
        columns = text.columns(self._held, int((text.ends - 1 - self._held).max()))
        is_missing = columns < text.ends[:, None] - 1
        columns = columns.where(is_missing, 0)
        is_held = torch.arange(start, device=columns.device) < self._held[:, None]
        self._in_text = torch.cat(
            [text.real[:, :start] & is_held, text.real.gather(1, columns) & is_missing], 1
        )
        return columns

    def _positions(self, columns: torch.Tensor) -> torch.Tensor:
        return self._text.positions.gather(1, columns.clamp(max=self._text.ids.shape[1] - 1))

    def _run(
        self, tokens: torch.Tensor, positions: torch.Tensor, mask: torch.Tensor, count: int
    ) -> torch.Tensor:
        model = self._model
        bias = (~mask).to(model.device, model.dtype) * torch.finfo(model.dtype).min
        # Clamping touches only unused nodes, nodes past the length limit, and a drafter's guesses.
        logits = model(
            input_ids=tokens.clamp(0, self._last_id).to(model.device),
            position_ids=positions.clamp(max=self._last_position).to(model.device),
            attention_mask=bias[:, None],
            use_cache=True,
            return_dict=True,
            **{self._cache_argument: self._cache},
            **({"logits_to_keep": count} if self._trims_logits else {}),
        ).logits
        return logits[:, -count:].to(tokens.device)


def _problem_with(model: Any, accepted: Container[str], length: int) -> str | None:
    config = model.config.get_text_config()
    if model.config.is_encoder_decoder:
        return "it is an encoder-decoder model"
    kinds = set(getattr(config, "layer_types", None) or ())
    if getattr(model, "_is_stateful", False) or kinds - {"full_attention", "sliding_attention"}:
        return "it has layers other than plain attention"
    if "position_ids" not in accepted or getattr(config, "alibi", False):
        return "it does not go by position_ids"
    if "use_cache" not in accepted and not hasattr(config, "use_cache"):
        return "it keeps no KV cache"
    if (attention := config._attn_implementation) not in ("sdpa", "eager", None):
        return f'attn_implementation="{attention}" takes no tree mask; load it with "sdpa"'
    # A sliding window goes by our mask, which has none. GPT-Neo's goes by the cache's columns.
    if "local" in getattr(config, "attention_layers", ()):
        return "it has local attention"
    if (window := getattr(config, "sliding_window", None)) and window < length:
        return f"its sliding_window of {window} is shorter than the {length} tokens asked for"
    return None
