"""Gives a greedy draft model a `DraftHead` where that pays.

That is on a CPU, which reads a float32 head more slowly than it screens the small copy. On a GPU
a pass of transformers waits for its Python and not for the head.
"""

import copy
import logging
import weakref
from typing import Any

import torch

from ..._ops.drafter_heads import Heads, Projection
from ..._types.probs import USUAL_KEEP

# Making the copy takes about as long as it saves in this many passes, so they come first.
PASSES_BEFORE = 128
_MOST_ROWS = 8


class _Head(torch.nn.Module):
    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        self._linear, self._passes = weakref.ref(linear), 0
        self.heads = Heads(logging.getLogger("specdec_jit"), USUAL_KEEP)

    @property
    def weight(self) -> Any:
        return self._linear().weight  # type: ignore[union-attr]

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        linear, rows = self._linear(), states.flatten(0, -2)
        assert linear is not None
        self._passes += 1
        if self._passes <= PASSES_BEFORE or len(rows) > _MOST_ROWS:
            return linear(states)
        self.heads.note_step()
        use = Projection(rows, linear.weight, linear.out_features, linear, linear.bias)
        return self.heads.rows(use).unflatten(0, states.shape[:-1])


_made: "weakref.WeakKeyDictionary[torch.nn.Linear, _Head]" = weakref.WeakKeyDictionary()


def with_draft_head(model: Any) -> Any:
    """Return a model that shares all but its head with this one, which is never changed."""
    linear = model._modules.get("lm_head")
    is_plain = type(linear) is torch.nn.Linear and "forward" not in vars(model)
    if not (is_plain and linear.weight.is_cpu and linear.weight.dtype == torch.float32):
        return model
    if linear not in _made:
        _made[linear] = _Head(linear)
    twin = copy.copy(model)
    twin._modules = model._modules | {"lm_head": _made[linear]}
    return twin
