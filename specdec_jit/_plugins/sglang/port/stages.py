"""The stages with which SGLang edits a step's logits before it accepts drafts."""

from typing import Any, NamedTuple

from torch import Tensor


class PenaltyTables(NamedTuple):
    """SGLang's own, under the names that the export `sglang_penalties` gives them."""

    counts: Tensor
    lengths: Tensor
    numbers: Tensor
    stop_tokens: Tensor
    requests: Tensor  # those of the batch that are penalised
    indices: Tensor  # the row of each in the tables


class Stages:
    """Each of them is applied at most once, and then counts as absent."""

    def __init__(self, step: Any, logits: Tensor, grammar_mask: Any) -> None:
        info, self._rows = step.batch.sampling_info, step.rows
        self._penalties, self._bias, self._mask = info.penalties, info.logit_bias, grammar_mask
        self.logits, self.result = logits, (logits, info)
        self.nodes: int = step.rows.width
        self.has_logprobs: bool = step.batch.return_logprob
        self.has_edited = False

    def has_biases(self) -> bool:
        return self._bias is not None

    def penalty_tables(self) -> PenaltyTables | None:
        own = self._penalties
        if own is None or (tables := own.pool.live_tables()) is None:
            return None
        return PenaltyTables(
            *(tables.counts, tables.lens, tables.params, tables.stop_token_ids),
            *(own.rows, own.penalty_indices),
        )

    def grammar_mask(self) -> Tensor | None:
        """For each row, a bit or a bool for each token."""
        return None if self._mask is None else self._mask.vocab_mask

    def apply_penalties(self, logits: Tensor) -> None:
        if self._penalties is not None:
            self._penalties.apply_verify(logits, self._rows)
            self.has_edited = True
        self._penalties = None

    def apply_biases(self, logits: Tensor) -> None:
        if self._bias is not None:
            self._bias.apply(logits, self.nodes)
            self.has_edited = True
        self._bias = None

    def apply_grammar(self, logits: Tensor) -> None:
        if self._mask is not None:
            self._mask.apply(logits)
            self.has_edited = True
        self._mask = None
