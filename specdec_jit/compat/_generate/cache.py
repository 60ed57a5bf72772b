"""The loop's own KV cache, and the moves between it and the caller's."""

from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

PLAIN_LAYERS = DynamicLayer, DynamicSlidingWindowLayer


class Layer(DynamicLayer):
    """Holds the columns from `first` on. A sliding layer drops earlier ones only when told to."""

    keys: Any
    values: Any

    def __init__(self, window: int = 0) -> None:
        super().__init__()
        self.window, self.is_sliding, self.first = window, bool(window), 0

    def get_seq_length(self) -> int:
        return self.first + super().get_seq_length()

    def get_mask_sizes(self, *args: Any) -> tuple[int, int]:
        return super().get_mask_sizes(*args)[0] - self.first, self.first

    def trim(self, shortest: int, end: int) -> None:
        """Keep the columns before `end` that a token in column `shortest` or later can see."""
        first = max(self.first, shortest - self.window + 1) if self.window else 0
        if self.is_initialized and (first, end) != (self.first, self.get_seq_length()):
            kept = slice(first - self.first, end - self.first)
            self.keys, self.values = self.keys[:, :, kept], self.values[:, :, kept]
            self.first = first


def can_be_copied(given: Any) -> bool:
    if given is None or "Quantized" in type(given).__name__:
        return given is None
    is_plain = not given.offloading and all(
        type(own) in PLAIN_LAYERS and own.is_initialized for own in given.layers
    )
    return is_plain or not given.get_seq_length()


def own_copy(given: Any, config: Any, batch: int) -> DynamicCache:
    """Its layers slide where the caller's do, or without those where the model's would."""
    own = DynamicCache()
    own.layer_class_to_replicate = Layer
    for layer in (DynamicCache(config=config) if given is None else given).layers:
        own.layers.append(Layer(getattr(layer, "sliding_window", 0)))
    if given is None or not (length := given.get_seq_length()):
        return own
    for copy, layer in zip(own.layers, given.layers, strict=True):
        if len(layer.keys) != batch:
            raise ValueError(f"the cache holds {len(layer.keys)} texts, but input_ids has {batch}")
        copy.update(layer.keys, layer.values)
        copy.first = length - layer.keys.shape[2]
    return own


def hand_back(own: DynamicCache, given: Any, end: int) -> None:
    """Extend the caller's cache up to a column, and empty the loop's on the way."""
    start = int(given.get_seq_length())
    for number, layer in enumerate(own.layers):
        if layer.is_initialized:
            # What a sliding layer has dropped is outside every later token's window.
            dropped = 0, 0, layer.first - start, 0
            entries = (x[:, :, : end - layer.first] for x in (layer.keys, layer.values))
            given.update(*(torch.nn.functional.pad(x, dropped) for x in entries), number)
        layer.keys = layer.values = None
