"""Gives the made-up steps of core/trial.py to vLLM's samplers and to the plugin."""

import functools
from collections.abc import Iterator

import numpy as np
import torch

from ..._launch.supplier import warm_up
from ..core.trial import LIKELY, OUTPUT, PROMPT, Outcome, Step, Trial
from .port import Batch, DraftRows, Output, Rows, Samplers
from .sampler import Plugin

# These are left to vLLM's own processors, and so try our calls of them.
_LEFT_TO_VLLM = [{"allowed_token_ids": [0, 2, 3, 7, 8], "presence_penalty": 0.47}]


def compare(plugin: Plugin, samples_drafts: bool) -> None:
    """Raises `Unsupported` if the two differ."""
    samplers, state = plugin.samplers, plugin.samplers.state
    like = torch.empty(state.vocabulary_size, dtype=samplers.logits_dtype, device=state.device)
    # Without a GPU, an interpreter runs vLLM's kernels, and takes long for each request.
    trial = Trial(lambda step: list(_run(plugin, step)), like, state.slots, not like.is_cuda)
    with warm_up():
        for drafts in {0, samplers.drafts}:
            trial.compare(drafts, samples_drafts and drafts > 0, _LEFT_TO_VLLM)
    plugin.faults.clear()


def _run(plugin: Plugin, step: Step) -> Iterator[tuple[Outcome, Outcome]]:
    """Processed log-probabilities show the rows after every edit and filter."""
    samplers, state = plugin.samplers, plugin.samplers.state
    modes = [state.logprobs_mode, *["processed_logprobs"] * step.wants_logprobs]
    listed = LIKELY if step.wants_logprobs else None
    settings = [own | {"logprobs": listed} for own in step.seeded_settings()]
    for mode in dict.fromkeys(modes):
        with samplers.made_up_requests(settings, PROMPT, OUTPUT, mode) as slots:
            plugin.slots.update()
            drafts = step.drafts(state.numbers()["draft_temperature"][slots].tolist())
            batch, q = _batch(samplers, step, slots, drafts), DraftRows()
            if step.samples_drafts:
                q = DraftRows(step.draft_logits.expand(state.slots, -1, -1))
            stock = samplers.own_sampler(batch.columns, q)
            ours = plugin.serve(batch, q, stock)
            theirs = stock(batch.logits, batch.inputs)
            outcome = functools.partial(_outcome, batch)
            yield outcome(Output.of(ours or theirs)), outcome(Output.of(theirs))


def _batch(samplers: Samplers, step: Step, slots_np: np.ndarray, drafts: torch.Tensor) -> Batch:
    (count, columns, _), device = step.logits.shape, step.logits.device
    slots, start = torch.from_numpy(slots_np).to(device), len(PROMPT + OUTPUT)
    depths = torch.arange(columns, dtype=torch.int32, device=device).repeat(count)
    cu_rows = np.arange(count + 1, dtype=np.int32) * columns
    lengths = np.full(count, start + columns, np.int32)
    rows = Rows(
        slots=slots,
        slots_np=slots_np,
        cu_rows=torch.from_numpy(cu_rows).to(device),
        cu_rows_np=cu_rows,
        longest_lengths=lengths,
        row_slots=slots.repeat_interleave(columns),
        depths=depths,
        input_ids=torch.nn.functional.pad(drafts, (1, 0), value=OUTPUT[-1]).flatten().int(),
        positions=depths.long() + start,
    )
    inputs = rows.as_input_batch(samplers.blank_batch(), torch.from_numpy(lengths).to(device))
    return Batch(step.logits.flatten(0, 1), inputs, columns)


def _outcome(batch: Batch, output: Output) -> Outcome:
    depths = torch.arange(batch.columns, device=output.tokens.device)
    tokens = output.tokens.where(depths < output.counts[:, None], -1)
    if output.scores is None:
        return Outcome(tokens)
    _, values, ranks = (x.unflatten(0, tokens.shape) for x in output.scores)
    accounted = (output.counts + output.rejected)[:, None].expand_as(tokens)
    return Outcome(tokens, torch.stack([values[..., 0], ranks, accounted], -1), values[..., 1:])
