"""Takes penalties and grammars out of SGLang's stages, which rewrite the logits, into a launch."""

from typing import Any

import torch

from ..._launch import abi
from ..._launch.export import Export
from ..._types.history import uninitialised_table
from .port import Call, PenaltyTables, Stages

_PENALTIES = Export("sglang", "sglang_penalties")
_MOST_STOPS = abi.constant("kMaxStopTokens")


def apply_what_cannot_wait(stages: Stages) -> None:
    """SGLang's biases touch few logits, but have to follow its penalties. A mask can be last."""
    logits, tables, mask = stages.logits, stages.penalty_tables(), stages.grammar_mask()
    if tables and (stages.has_biases() or tables.stop_tokens.shape[1] > _MOST_STOPS):
        stages.apply_penalties(logits)
    stages.apply_biases(logits)
    # xgrammar and llguidance make a bitmask, and outlines does not.
    if mask is not None and (mask.dtype != torch.int32 or 32 * mask.shape[-1] < logits.shape[-1]):
        stages.apply_grammar(logits)


def apply_the_rest(stages: Stages, logits: torch.Tensor) -> None:
    """Do it in SGLang's way after all."""
    stages.apply_penalties(logits)
    stages.apply_grammar(logits)


def with_the_rest(stages: Stages, call: Call) -> Call:
    tables, mask = stages.penalty_tables(), stages.grammar_mask()
    penalties = penalty_settings(tables, len(call.candidates)) if tables else {}
    bitmask = None if mask is None else mask.unflatten(0, (-1, stages.nodes))
    return call._replace(
        settings=call.settings | penalties, drafting=call.drafting | {"token_bitmask": bitmask}
    )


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
