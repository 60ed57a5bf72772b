"""TensorRT-LLM's EAGLE step."""

from typing import NamedTuple

import torch

from .._launch.checks import expect_drafts, expect_rows, flag
from .._launch.export import Export, named
from .._launch.gate import expect_main
from .._ops.tree_utils import extract_draft_tokens
from .._ops.verify import VERIFY, run_verification, tree_fields
from .._types.result import VerifyResult
from .._types.sampling import Ints, settings_of

__all__ = ["EagleOutputs", "eagle_sample_and_accept_draft_tokens", "extract_draft_tokens"]

_INPUTS, _OUTPUTS = Export("adapters", "eagle_inputs"), Export("adapters", "eagle_outputs")


class EagleOutputs(NamedTuple):
    """The plugin's seven outputs, in its order. All are int32, and every cell is written."""

    accepted_tokens: torch.Tensor
    """[B, P]: the target's picks along the best path, then -1."""
    num_accepted_tokens: torch.Tensor
    """[B]: the accepted drafts, plus one."""
    accepted_paths: torch.Tensor
    """[B]: the lowest row of `paths` with the longest match."""
    last_accepted_tokens: torch.Tensor
    """[B]: the next step's root."""
    exclusive_sum_last_accepted_indices: torch.Tensor
    """[B]: the row of `logits` that gave that token."""
    next_draft_tokens: torch.Tensor
    """[B, N - 1]: all -1, for the drafter to fill."""
    next_draft_lens: torch.Tensor
    """[B]: all 0, for the drafter to fill."""


def eagle_sample_and_accept_draft_tokens(
    logits: torch.Tensor,
    draft_tokens: torch.Tensor,
    draft_lens: torch.Tensor,
    temperature: torch.Tensor | None,
    rand_validation: torch.Tensor | None,
    paths: torch.Tensor,
    *,
    greedy_sampling: bool = True,
    seed: Ints | None = None,
    offset: Ints | None = None,
    generator: torch.Generator | None = None,
    status: torch.Tensor | None = None,
) -> EagleOutputs:
    """Do the work of the `EagleSampleAndAcceptDraftTokens` plugin, in its six-input form.

    Args:
        logits: [sum(draft_lens + 1), V], packed, in float32, float16 or bfloat16.
        draft_tokens: [B, N - 1], padded with -1. Node n holds column n - 1.
        draft_lens: [B]: the draft nodes of each request. Later nodes are never accepted.
        temperature: [B]. As in the plugin it is not read, unless `greedy_sampling` is False.
        rand_validation: not read.
        paths: [B, N, P]: lists of nodes from the root, padded with -1. Numbers grow along a path.
        greedy_sampling: if False, sample losslessly at `temperature`, using `seed`, `offset` and
            `generator` as `verify_chain` does.
        status: int32 [B], to receive the `Status` flags, for which the plugin has no output.
    """
    logits = expect_main("logits", logits)
    batch, size = expect_drafts("draft_tokens", draft_tokens, with_root=False)
    expect_rows("draft_tokens", batch * size)
    if logits.dim() != 2:
        raise ValueError(f"logits must have shape [rows, V], got {list(logits.shape)}")
    is_greedy = flag("greedy_sampling", greedy_sampling)
    heat = 0.0 if is_greedy else expect_main("temperature", temperature)

    # A tensor each: torch.compile loses the offsets of written views of one dynamic tensor.
    def ints(*shape: int) -> torch.Tensor:
        return logits.new_empty(shape, dtype=torch.int32)

    tokens, parents, first_paths, picks, nodes = (ints(batch, size) for _ in range(5))
    accepted, flags = ints(batch), ints(batch)
    cu_rows = logits.new_empty(batch + 1, dtype=torch.int64)
    given = {
        "logits": logits,
        "draft_tokens": draft_tokens,
        "draft_lens": draft_lens,
        "paths": paths,
    }
    layout = {"first_paths": first_paths, "cu_rows": cu_rows}
    _INPUTS.launch(given | layout | {"tokens": tokens, "parents": parents})
    result = VerifyResult(picks, accepted, flags if status is None else status, nodes)
    fields = settings_of(None, heat, seed=seed, offset=0 if offset is None else offset)
    fields |= tree_fields(tokens, parents) | {"ranks": first_paths}
    run_verification(VERIFY, logits, fields, cu_rows=cu_rows, out=result, generator=generator)
    counts, best, last, rows, lens = (ints(batch) for _ in range(5))
    outputs = EagleOutputs(
        ints(batch, paths.shape[2]), counts, best, last, rows, ints(batch, size - 1), lens
    )
    verdict = {"tokens": picks, "nodes": nodes, "num_accepted": accepted}
    _OUTPUTS.launch(verdict | layout | {"path_length": paths.shape[2]} | named(outputs))
    return outputs
