"""The options of a call that are ours."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..._launch.checks import expect_int
from ..._launch.gate import number
from ..._types.probs import LONGEST_LIST, USUAL_KEEP
from ..._types.sampling import Ints
from .drafters import Drawing
from .lookup import USUAL_NGRAM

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
    tokenizers: tuple[Any, Any] | None = None
    """The target's and the draft model's, if they differ."""

    def has_drafter(self, config: Any) -> bool:
        return self.draft_model is not None or self.lookup(config) is not None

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
        ngram = config.max_matching_ngram_size
        return (
            _within("prompt_lookup_num_tokens", most, 1, 1023),
            _within("max_matching_ngram_size", USUAL_NGRAM if ngram is None else ngram, 1, 1023),
        )


def _within(name: str, value: Any, least: int, most: int) -> int:
    if not least <= (value := expect_int(name, value)) <= most:
        raise ValueError(f"{name} must be from {least} to {most}, got {value}")
    return value
