"""Draws vLLM's probabilistic drafts with `propose`, and keeps short lists for its dense cache."""

import os
from pkgutil import resolve_name
from typing import Any

import torch

from ..._kernels import library
from ..._launch import launch
from ..._ops.verify import drafting_code
from ..._sampling import unbound
from ..._sparse import LONGEST_LIST, USUAL_KEEP, SparseProbs
from .support import SPECULATORS

KEEP = "SPECDEC_JIT_DRAFT_KEEP"
_ONE_CHILD = 1, drafting_code("with_replacement")


def keep_setting() -> int:
    """How many tokens a draft's q has. 0 leaves the drafting to vLLM."""
    text = os.environ.get(KEEP) or str(USUAL_KEEP)
    if not (text.isdecimal() and int(text) <= LONGEST_LIST):
        raise ValueError(f"{KEEP} must be a number from 0 to {LONGEST_LIST}, got {text!r}")
    return int(text)


class DenseCache:
    """Keeps a speculator from allocating its cache while it loads, as it may turn out to need none.

    Making one changes nothing unless the plugin could draft for that speculator.
    """

    def __init__(self, runner: Any) -> None:
        self.speculator = runner.speculator
        self._arguments: list[Any] = []
        parallel = runner.parallel_config
        # With these two options, other code of vLLM's reads the cache.
        is_shared = parallel.enable_batch_sharded_sampling or runner.pcp_manager is not None
        is_served = type(self.speculator) in map(resolve_name, SPECULATORS)
        if keep_setting() and is_served and not is_shared:
            self.speculator._init_draft_logits = self._arguments.append

    def is_postponed(self) -> bool:
        """Whether the speculator has asked for it, and still has nothing in its place."""
        return bool(self._arguments) and self.speculator.draft_logits is None

    def allocate(self) -> None:
        type(self.speculator)._init_draft_logits(self.speculator, *self._arguments)


class DraftLists:
    """Stands in for the cache. vLLM only hands it on to the rejection sampler."""

    row_mapping = None

    def __init__(self, speculator: Any, settings: Any, vocabulary_size: int) -> None:
        """`settings` has the temperature, the filters and the seed of each slot."""
        self._speculator, self._settings, self._size = speculator, settings, vocabulary_size
        device, steps = settings.temperature.device, speculator.num_speculative_steps
        self.q = SparseProbs.empty(len(settings.temperature), steps, keep_setting(), device)
        library("propose", device).finish_loading()

    def install(self) -> None:
        self._speculator.draft_logits, self._speculator.sample_draft = self, self._sample_draft

    def assign(self, *_: Any) -> None:
        """Only a sharded cache has rows to give out."""

    def _sample_draft(
        self,
        hidden_states: torch.Tensor,
        sample_src_positions: torch.Tensor,
        idx_mapping: torch.Tensor,
        temperature: torch.Tensor,
        seeds: torch.Tensor,
        draft_step: torch.Tensor,
        draft_logits: Any,
        spec_step_idx: int = 0,
        num_steps: int = 1,
    ) -> torch.Tensor:
        """This is captured in vLLM's graphs, so one kernel serves requests of all kinds."""
        logits = self._speculator.compute_draft_logits(hidden_states, spec_step_idx)
        rows = logits if logits.shape[1] <= self._size else logits[:, : self._size]
        tokens = logits.new_empty(len(logits), 1, dtype=torch.int64)
        _, settings = unbound(self._settings._replace(offset=sample_src_positions))
        inputs = (
            rows, None, None, None, None, idx_mapping, *settings, None, None, self.q.ids.shape[2],
            *_ONE_CHILD, draft_step, True,
        )  # fmt: skip
        launch("propose", "propose_padded", inputs, (tokens, *self.q), True)
        self._speculator._maybe_predict_acceptance(logits, idx_mapping, draft_step)
        return tokens.view(-1)
