"""The stages with which SGLang edits a step's logits before it accepts drafts."""

from typing import Any, NamedTuple

from torch import Tensor

from .logits import StepLogits


class PenaltyTables(NamedTuple):
    """SGLang's own, under the names that the export `sglang_penalties` gives them."""

    counts: Tensor
    lengths: Tensor
    numbers: Tensor
    stop_tokens: Tensor
    requests: Tensor  # those of the batch that are penalised
    indices: Tensor  # the row of each in the tables


class Biases(NamedTuple):
    """The entries of all the batch's requests, in the order of those."""

    rows: Tensor
    token_ids: Tensor
    values: Tensor


class Stages:
    """Each of them is applied at most once, and then counts as absent."""

    def __init__(self, step: Any, logits: Tensor, grammar_mask: Any, wide: StepLogits) -> None:
        self.info = info = step.batch.sampling_info
        self._penalties, self._bias, self._mask = info.penalties, info.logit_bias, grammar_mask
        self._rows, self._wide, self.logits = step.rows, wide, logits
        self.nodes: int = step.rows.width
        self.has_logprobs: bool = step.batch.return_logprob
        self.has_edited = False
        requests = () if self._bias is None else step.batch.reqs
        self.most_biases = max(
            (len(own.sampling_params.logit_bias or ()) for own in requests), default=0
        )

    def biases(self) -> Biases | None:
        own = self._bias
        return None if own is None else Biases(own.rows, own.token_ids, own.values)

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

    def apply_penalties(self) -> None:
        if self._penalties is not None:
            self._penalties.apply_verify(self._logits_to_edit(), self._rows)
        self._penalties = None

    def apply_biases(self) -> None:
        if self._bias is not None:
            self._bias.apply(self._logits_to_edit(), self.nodes)
        self._bias = None

    def apply_grammar(self) -> None:
        if self._mask is not None:
            self._mask.apply(self._logits_to_edit())
        self._mask = None

    def _logits_to_edit(self) -> Tensor:
        self.logits, self.has_edited = self._wide.widened(self.logits), True
        return self.logits
