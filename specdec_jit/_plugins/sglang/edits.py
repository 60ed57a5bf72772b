"""Takes penalties and grammars out of SGLang's stages, which rewrite the logits, into a launch."""

from typing import Any, NamedTuple

import torch

from ..._launch import launch
from ..._ops.history import uninitialised_table

_MOST_STOPS = 1024


class Edits(NamedTuple):
    """What SGLang's stages have left undone. Either part may be None."""

    penalties: Any
    grammar_mask: Any
    rows: Any

    def apply(self, logits: torch.Tensor) -> None:
        """Do it in SGLang's way after all."""
        if self.penalties is not None:
            self.penalties.apply_verify(logits, self.rows)
        if self.grammar_mask is not None:
            self.grammar_mask.apply(logits)

    def bitmask(self) -> torch.Tensor | None:
        mask = self.grammar_mask
        return mask and mask.vocab_mask.unflatten(0, (-1, self.rows.width))

    def settings(self) -> dict[str, Any]:
        tables = self.penalties and self.penalties.pool.live_tables()
        return {} if tables is None else penalty_settings(self.penalties, tables)


def can_wait(step: Any) -> bool:
    """Whether no later stage needs the edited logits, and nothing but the accept reads them."""
    info = step.batch.sampling_info
    has_later_stage = info.facts.custom_logit_processor or info.facts.sanitize
    is_read = step.batch.return_logprob or info.sampling_mask_batch_indices is not None
    return not (has_later_stage or is_read) and step.watermark is None


def postpone(step: Any, logits: torch.Tensor, grammar_mask: Any) -> Edits:
    """Apply the edits that a launch cannot take, and return the others."""
    info, rows = step.batch.sampling_info, step.rows
    penalties, bias = info.penalties, info.logit_bias
    tables = penalties and penalties.pool.live_tables()
    # SGLang's biases touch few logits, but have to come after its penalties. A mask can come last.
    if tables and (bias is not None or tables.stop_token_ids.shape[1] > _MOST_STOPS):
        penalties.apply_verify(logits, rows)
        penalties = None
    if bias is not None:
        bias.apply(logits, rows.width)
    if grammar_mask is not None and not _is_bitmask(grammar_mask.vocab_mask, logits):
        grammar_mask.apply(logits)
        grammar_mask = None
    return Edits(penalties, grammar_mask, rows)


def _is_bitmask(mask: torch.Tensor, logits: torch.Tensor) -> bool:
    """xgrammar and llguidance make one, and outlines does not."""
    return mask.dtype == torch.int32 and 32 * mask.shape[-1] >= logits.shape[-1]


def penalty_settings(penalties: Any, tables: Any) -> dict[str, Any]:
    """The fields of a `Sampling` with an entry for each request of the batch, in one launch."""
    counts, batch = tables.counts, penalties.batch_size
    history = uninitialised_table(batch, counts.shape[1], counts.device)
    numbers = counts.new_empty(4, batch)
    stops = counts.new_empty(batch, tables.stop_token_ids.shape[1])
    inputs = *tables, penalties.rows, penalties.penalty_indices
    launch("sglang", "penalties", inputs, (history, numbers, stops), True)
    frequency, presence, repetition, _ = numbers.view(torch.float32)
    return {
        "frequency_penalty": frequency,
        "presence_penalty": presence,
        "repetition_penalty": repetition,
        "history": history,
        "min_tokens": numbers[3],
        "stop_tokens": stops,
    }
