"""A speculator whose drafts the plugin can draw, and the dense cache that it then does without."""

import functools
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any, NamedTuple

from torch import Tensor

from ...core import guard
from ...core.engine import Unsupported
from . import names
from .batch import DraftLists, DraftRows


class DraftRequest(NamedTuple):
    """One call of the drafter. The tensors have an entry for each row, or one for all."""

    logits: Tensor
    positions: Tensor  # of the token before the draft
    slots: Tensor
    step: Tensor
    earlier_drafts: Tensor | None  # None if all of a step's drafts are drawn at once


class Speculator:
    def __init__(self, speculator: Any) -> None:
        self._own, self._allocate = speculator, speculator._init_draft_logits
        self._postponed: Callable[[], None] | None = None
        self._has_other_cache = False
        self.steps: int = speculator.num_speculative_steps
        config = speculator.speculative_config
        self.temperature_scale: float | None = getattr(config, "draft_temperature_scale", None)
        self.needs_argmax: bool = self.temperature_scale == 0 or config.use_local_argmax_reduction
        self._drafts: Tensor = speculator.draft_tokens
        self._call = guard.Parameters(
            *(names.VLLM.log, speculator.sample_draft),
            needed="hidden_states sample_src_positions idx_mapping draft_step spec_step_idx",
            others="temperature seeds draft_logits num_steps",
        )
        # A single step cannot be left to vLLM's code later, as that needs the dense cache.
        methods = {name for name in vars(resolve_name(names.CACHE)) if not name.startswith("_")}
        if self._call.defaults or methods - {*names.KNOWN[names.CACHE].split()}:
            raise Unsupported("it draws its drafts in another way")
        self._logits = guard.by_name(speculator.compute_draft_logits, "hidden_states spec_step_idx")
        predict = speculator._maybe_predict_acceptance
        self._predict = guard.by_name(predict, "logits idx_mapping draft_step")

    def postpone_cache(self) -> None:
        """Keep it from allocating the cache while it loads, as it may turn out to need none."""

        def postpone(*args: Any, **keywords: Any) -> None:
            self._postponed = functools.partial(self._allocate, *args, **keywords)
            if len(args) + len(keywords) > 1:
                self._has_other_cache = True
                self.restore_cache()

        self._own._init_draft_logits = postpone

    def is_waiting_for_cache(self) -> bool:
        """Raises `Unsupported` if it has asked for a cache whose contents we cannot vouch for."""
        if self._has_other_cache:
            raise Unsupported("_init_draft_logits gets more than the target model")
        return self._postponed is not None

    def restore_cache(self) -> None:
        """Undo `postpone_cache`, and allocate the cache unless lists have taken its place."""
        vars(self._own).pop("_init_draft_logits", None)
        allocate, self._postponed = self._postponed, None
        if allocate is not None:
            allocate()

    def install(
        self, q: DraftRows, prepare: Callable[[], None], draw: Callable[[DraftRequest], Tensor]
    ) -> None:
        """`prepare` is called between a step's verification and its drafting."""

        def sample_draft(*args: Any, **keywords: Any) -> Tensor:
            given = self._call.read(args, keywords)
            assert given is not None
            logits = self._logits(given["hidden_states"], given["spec_step_idx"])
            slots, step = given["idx_mapping"], given["draft_step"]
            earlier = None if step.dim() else self._drafts[: len(logits)]
            tokens = draw(DraftRequest(logits, given["sample_src_positions"], slots, step, earlier))
            self._predict(logits, slots, step)
            return tokens

        self._own.draft_logits, self._own.sample_draft = DraftLists(q, prepare), sample_draft
        self._postponed = None
