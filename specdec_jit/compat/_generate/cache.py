"""Moves keys and values between the caller's KV cache and the loop's own.

The loop's cache keeps every column in every layer, as it has to take drafts back.
"""

from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer


def own_copy(given: Any, batch: int) -> DynamicCache:
    own = DynamicCache()
    if given is None or not (length := given.get_seq_length()):
        return own
    for number, layer in enumerate(given.layers):
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) or given.offloading:
            raise ValueError(
                "a filled cache must be a DynamicCache that is not offloaded, got a"
                f" {type(given).__name__} with a {type(layer).__name__}"
            )
        if len(layer.keys) != batch:
            raise ValueError(f"the cache holds {len(layer.keys)} texts, but input_ids has {batch}")
        # What a sliding layer has dropped is outside every later token's window.
        dropped = 0, 0, length - layer.keys.shape[2], 0
        own.update(
            *(torch.nn.functional.pad(x, dropped) for x in (layer.keys, layer.values)), number
        )
    return own


def hand_back(own: DynamicCache, given: Any, end: int) -> None:
    """Extend the caller's cache up to a column, and empty the loop's on the way."""
    new = slice(int(given.get_seq_length()), end)
    for number, layer in enumerate(own.layers):
        given.update(layer.keys[:, :, new], layer.values[:, :, new], number)
        layer.keys = layer.values = None
