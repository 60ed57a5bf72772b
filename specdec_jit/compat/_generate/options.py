"""The options of a call: those that are ours, and the refusal of those that cannot be honoured."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..._launch.checks import expect_int, refuse
from ..._launch.gate import number
from ..._types.probs import LONGEST_LIST, USUAL_KEEP
from ..._types.sampling import Ints
from .drafters import Drawing

# What `generate` prepares for a loop of its own, and this one makes for itself.
_PREPARED = {"use_cache", "logits_to_keep", "cache_position"}
_OUTPUTS = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")
# Each of these asks for another way of decoding.
_OTHER_MODES = (
    "dola_layers", "force_words_ids", "constraints", "token_healing", "assistant_early_exit",
    "assistant_ensemble_weight", "use_mtp", "speculation_type",
)  # fmt: skip
CACHE_NAMES = ("cache", "past_key_values")
_MEDIA = "mm_encoder_outputs"
_MOST_ADAPTIVE_DRAFTS = 20


@dataclass(frozen=True)
class Options:
    """`speculate` describes them. `drafts` is None for a length that adapts."""

    draft_model: Any = None
    drafts: int | Sequence[int] | None = None
    drafting: str | None = "without_replacement"
    rule: str = "block"
    seed: Ints | None = None
    on_step: Callable[..., object] | None = None
    keep: int | None = None
    prompt_lookup_num_tokens: int | None = None
    streamer: Any = None

    def drawing(self, config: Any) -> Drawing:
        drafts = self.drafts
        if drafts is None:
            drafts = config.num_assistant_tokens or _MOST_ADAPTIVE_DRAFTS
        if isinstance(drafts := number(drafts), int):
            widths = (1,) * _within("drafts", drafts, 0, 1023)
        else:
            widths = tuple(map(number, drafts))
        return Drawing(
            widths,
            None if self.rule == "typical" else self.drafting,
            float(config.temperature or 1.0) * bool(config.do_sample),
            USUAL_KEEP if self.keep is None else _within("keep", self.keep, 0, LONGEST_LIST),
        )

    def lookup(self, config: Any) -> tuple[int, int] | None:
        """The most drafts and the longest n-gram of prompt lookup, if that is asked for."""
        most = self.prompt_lookup_num_tokens
        if (most := config.prompt_lookup_num_tokens if most is None else most) is None:
            return None
        ngram = 3 if config.max_matching_ngram_size is None else config.max_matching_ngram_size
        return (
            _within("prompt_lookup_num_tokens", most, 1, 1023),
            _within("max_matching_ngram_size", ngram, 1, 1023),
        )


def _within(name: str, value: Any, least: int, most: int) -> int:
    if not least <= (value := expect_int(name, value)) <= most:
        raise ValueError(f"{name} must be from {least} to {most}, got {value}")
    return value


def check_config(config: Any) -> None:
    refuse(
        num_beams=(config.num_beams or 1) > 1,
        penalty_alpha=bool(config.penalty_alpha) and not config.do_sample and config.top_k != 1,
        **{name: getattr(config, name, None) not in (None, False) for name in _OTHER_MODES},
        **{name: config.return_dict_in_generate and getattr(config, name) for name in _OUTPUTS},
        **{'cache_implementation="quantized"': config.cache_implementation == "quantized"},
    )


def attention_mask(ids: torch.Tensor, model_kwargs: dict[str, Any], cached: int) -> torch.Tensor:
    """Return the prompt's mask, and refuse all else that would reach the model."""
    ours = {*_PREPARED, *CACHE_NAMES}
    given = {k: v for k, v in model_kwargs.items() if v is not None and k not in ours}
    if not any(value is not None for value in given.get(_MEDIA, {}).values()):
        given.pop(_MEDIA, None)  # a multimodal model gets this for plain text too
    mask = given.pop("attention_mask", torch.ones_like(ids))
    positions = given.pop("position_ids", usual := mask.cumsum(1) - 1)
    refuse(**dict.fromkeys(given, True))
    if ids.shape[1] == 0 or not mask[:, -1].all():
        raise ValueError("input_ids must hold a token for each text, and be padded on the left")
    if cached >= ids.shape[1] or not mask.shape[1] == positions.shape[-1] == ids.shape[1]:
        raise ValueError(
            f"input_ids must hold the whole text: the {cached} tokens of the cache and at least one"
            f" more, as many as attention_mask has. It has {ids.shape[1]}."
        )
    refuse(position_ids=bool(((positions != usual) & (mask != 0)).any()))
    return mask
