"""Keeps the target's logits in the dtype of its LM head, until SGLang's own code needs them."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import names
from .heads import is_plain

_HALVES = torch.bfloat16, torch.float16

# With any of these, SGLang widens the logits anyway, or gives each graph a buffer of its own.
_WIDENING = (
    "do_tensor_parallel_all_gather", "final_logit_softcapping", "rl_on_policy_target",
    "verify_lm_head",
)  # fmt: skip


class TargetProcessors(NamedTuple):
    """The target's `LogitsProcessor`s that can leave a verification's logits in 16 bits.

    SGLang does that for its beam search.
    """

    modules: list[Any]
    dtype: torch.dtype

    @classmethod
    def of(cls, scheduler: Any) -> "TargetProcessors | None":
        model, kind = scheduler.tp_worker.model_runner.model, resolve_name(names.PROCESSOR)
        found = (own for own in model.modules() if type(own) is kind)
        modules = [own for own in found if not any(vars(own)[name] for name in _WIDENING)]
        return cls(modules, scheduler.model_config.dtype) if modules else None

    def install(self) -> None:
        for processor in self.modules:
            processor._get_logits = _without_widening(processor._get_logits)


def _without_widening(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def get_logits(states: Tensor, head: Any, metadata: Any, *args: Any, **more: Any) -> Tensor:
        # Only a plain head writes into the buffer that all graphs share.
        if metadata.forward_mode.is_target_verify() and is_plain(head):
            metadata.logits_in_lm_head_dtype = True
        return stock(states, head, metadata, *args, **more)

    return get_logits


class StepLogits:
    """The logits of the step under way. Without an output, it changes nothing."""

    def __init__(self, output: Any = None) -> None:
        logits = None if output is None else output.next_token_logits
        self._output = output
        self._narrow = logits if logits is not None and logits.dtype in _HALVES else None

    def widened(self, value: Any) -> Any:
        """Return the float32 copy in place of the 16-bit logits, and anything else as it is."""
        if self._narrow is None:
            return value
        if self._output.next_token_logits is self._narrow:
            self._output.next_token_logits = self._narrow.float()
        return self._output.next_token_logits if value is self._narrow else value

    def call(self, stock: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        """Call a function of SGLang's that reads the logits."""
        wide = {name: self.widened(value) for name, value in keywords.items()}
        return stock(*map(self.widened, args), **wide)
