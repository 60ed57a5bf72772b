"""What `model.generate` hands to a decoding loop, and what the loop hands back."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

import torch
from transformers.generation import GenerateDecoderOnlyOutput
from transformers.generation.utils import ALL_CACHE_NAMES

from ..._types.result import VerifyResult

if TYPE_CHECKING:
    from .options import Options

LOG = logging.getLogger("specdec_jit")
BROKEN_LOGITS = "the model's logits hold a NaN or +inf, or allow no token"


@dataclass(frozen=True)
class Call:
    options: "Options"
    model: Any
    ids: torch.Tensor
    processors: Any
    criteria: Any
    config: Any
    inputs: dict[str, Any]
    """The model's further arguments."""

    def mask(self) -> torch.Tensor:
        """That of `ids`. A cache or embeddings may stand for further columns before them."""
        mask = self.inputs.get("attention_mask")
        if mask is None or mask.ndim != 2 or mask.shape[1] < self.ids.shape[1]:
            return torch.ones_like(self.ids)
        return mask[:, mask.shape[1] - self.ids.shape[1] :]

    def cached(self) -> int:
        cache = cache_in(self.inputs)
        return int(cache.get_seq_length()) if hasattr(cache, "get_seq_length") else 0

    def outputs(self) -> list[str]:
        """The fields of the result that are asked for, each with an entry for every token."""
        names = "scores", "logits", "attentions", "hidden_states"
        asked = [name for name in names if getattr(self.config, f"output_{name}")]
        return asked if self.config.return_dict_in_generate else []

    def seed(self) -> Any:
        seed = self.options.seed
        return int(torch.randint(2**63 - 1, ())) if seed is None else seed

    def finish(self, sequences: torch.Tensor, cache: Any, **outputs: Any) -> Any:
        if self.options.streamer is not None:
            self.options.streamer.end()
        if not self.config.return_dict_in_generate:
            return sequences
        name = next(f.name for f in fields(GenerateDecoderOnlyOutput) if f.name in ALL_CACHE_NAMES)
        return GenerateDecoderOnlyOutput(sequences=sequences, **{name: cache}, **outputs)


@dataclass(frozen=True)
class Step:
    """What one pass of the target added to each text."""

    tokens: torch.Tensor
    """int32 [B, columns]: the new tokens, then -1."""
    logprobs: torch.Tensor
    """float32, like `tokens`: as in `VerifyResult`."""
    _verify: Callable[..., VerifyResult] | None = field(default=None, repr=False)
    """Judges the step's drafts again. It holds their logits, so it lasts only for the callback."""


def cache_in(inputs: Any) -> Any:
    return next((inputs[name] for name in ALL_CACHE_NAMES if inputs.get(name) is not None), None)


def log_no_drafts(reason: str) -> None:
    LOG.warning("specdec_jit decodes without drafts: %s", reason)
