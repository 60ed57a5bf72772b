"""Takes the edits out of SGLang's stages, which rewrite the logits, into a launch."""

from typing import Any

import torch

from ..._launch import abi
from ..._launch.export import Export, Fields
from ..._types.history import uninitialised_table
from .port import Biases, Call, PenaltyTables, Stages

_PENALTIES = Export("sglang", "sglang_penalties")
_MOST_STOPS, _MOST_BIASES = abi.constant("kMaxStopTokens"), abi.constant("kMaxBiases")


def apply_what_cannot_wait(stages: Stages) -> None:
    """That is what our launch cannot hold. Biases have to follow penalties, and a mask need not."""
    tables, mask = stages.penalty_tables(), stages.grammar_mask()
    has_many_biases = stages.most_biases > _MOST_BIASES
    if has_many_biases or (tables and tables.stop_tokens.shape[1] > _MOST_STOPS):
        stages.apply_penalties()
    if has_many_biases:
        stages.apply_biases()
    # xgrammar and llguidance make a bitmask, and outlines does not.
    size = stages.logits.shape[-1]
    if mask is not None and (mask.dtype != torch.int32 or 32 * mask.shape[-1] < size):
        stages.apply_grammar()


def apply_the_rest(stages: Stages) -> None:
    """Do it in SGLang's way after all."""
    stages.apply_penalties()
    stages.apply_grammar()
    stages.apply_biases()


def with_the_rest(stages: Stages, call: Call, lists: "BiasLists") -> Call:
    tables, mask, batch = stages.penalty_tables(), stages.grammar_mask(), len(call.candidates)
    settings = call.settings | (penalty_settings(tables, batch) if tables else {})
    if biases := stages.biases():
        settings |= lists.of(biases, batch, stages.most_biases)
    bitmask = None if mask is None else mask.unflatten(0, (-1, stages.nodes))
    return call._replace(
        logits=stages.logits, settings=settings, drafting=call.drafting | {"token_bitmask": bitmask}
    )


class BiasLists:
    """Gives each request a list of its own. SGLang keeps its one list until the batch changes."""

    def __init__(self) -> None:
        self._last: tuple[Biases, Fields] | None = None

    def of(self, biases: Biases, batch: int, longest: int) -> Fields:
        last = self._last
        if last is None or last[0].rows is not biases.rows or len(last[1]["bias_ids"]) != batch:
            rows = biases.rows
            places = (
                rows,
                torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows, rows),
            )
            ids, values = (
                rows.new_full((batch, longest), -1),
                biases.values.new_zeros(batch, longest),
            )
            ids[places], values[places] = biases.token_ids, biases.values
            last = self._last = biases, {"bias_ids": ids, "bias_values": values}
        return last[1]


def penalty_settings(tables: PenaltyTables, batch: int) -> dict[str, Any]:
    """The fields of a `Sampling` with an entry for each request of the batch, in one launch."""
    counts = tables.counts
    history = uninitialised_table(batch, counts.shape[1], counts.device)
    numbers = counts.new_empty(4, batch)
    stops = counts.new_empty(batch, tables.stop_tokens.shape[1])
    outputs = {"out_history": history, "out_numbers": numbers, "out_stop_tokens": stops}
    _PENALTIES.launch(tables._asdict() | outputs, writes_ours=True)
    frequency, presence, repetition, _ = numbers.view(torch.float32)
    return {
        "frequency_penalty": frequency,
        "presence_penalty": presence,
        "repetition_penalty": repetition,
        "history": history,
        "min_tokens": numbers[3],
        "stop_tokens": stops,
    }
