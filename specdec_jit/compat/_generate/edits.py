"""transformers' repetition penalty and minimum lengths, as settings of the verification."""

from typing import Any

import torch
import transformers as hf

from ..._ops.history import TokenHistory


class Edits:
    """Takes the last of `processors` out of that list, as far as the kernel can do their work."""

    def __init__(self, processors: list[Any], stops: list[int], prompt: torch.Tensor) -> None:
        self._least_length, self._penalty, self._prompt = 0, None, prompt
        self._history: TokenHistory | None = None
        while processors and (length := _least_length(processors[-1], stops)) is not None:
            self._least_length = max(self._least_length, length)
            processors.pop()
        if processors and type(processors[-1]) is hf.RepetitionPenaltyLogitsProcessor:
            ignored = processors[-1].prompt_ignore_length
            ignored = torch.as_tensor(0 if ignored is None else ignored).to(prompt).view(-1, 1)
            if (ignored <= prompt.shape[1]).all():
                columns = torch.arange(prompt.shape[1], device=prompt.device)
                self._prompt = prompt.where(columns >= ignored, -1)
                self._penalty = processors.pop().penalty

    def start_history(self, vocabulary_size: int) -> None:
        """Only the target's logits tell the vocabulary's size, so the first drafts go without."""
        if self._penalty is not None and self._history is None:
            self._history = TokenHistory(len(self._prompt), vocabulary_size, self._prompt.device)
            for slot, ids in enumerate(self._prompt):
                self._history.start(slot, ids.where(ids < vocabulary_size, -1))

    def minimum(self, lengths: torch.Tensor) -> dict[str, Any]:
        """Fields of a `Sampling`, for a step from texts of these lengths."""
        if not self._least_length or not (lengths < self._least_length).any():
            return {}
        return {"min_tokens": (self._least_length - lengths).clamp(min=0)}

    def penalty(self) -> dict[str, Any]:
        """Likewise, once the history has been started."""
        if self._history is None:
            return {}
        return {"repetition_penalty": self._penalty, "history": self._history}

    def count(self, tokens: torch.Tensor) -> None:
        if self._history is not None:
            self._history.extend(tokens)


def _least_length(processor: Any, stops: list[int]) -> int | None:
    """The length up to which a processor bans just the stop tokens, if that is what it does."""
    if type(processor) is hf.MinLengthLogitsProcessor:
        length = processor.min_length
    elif type(processor) is hf.MinNewTokensLengthLogitsProcessor:
        length = processor.prompt_length_to_skip + processor.min_new_tokens
    else:
        return None
    return length if {*processor.eos_token_id.flatten().tolist()} == {*stops} else None
