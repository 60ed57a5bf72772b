"""Keeps a `TokenHistory` in step with vLLM's texts, for the slots whose penalties we apply."""

import torch

from ..._launch.export import Export
from ..._ops.history import TokenHistory
from ..._types.history import history_fields
from .port import State

_ADMIT, _CATCH_UP = Export("vllm", "vllm_admit"), Export("vllm", "vllm_catch_up")


class Penalties:
    """vLLM's own counts are dense, so reading them would take longer than reading the logits."""

    def __init__(self, state: State, is_penalised: torch.Tensor, prefill_len: torch.Tensor) -> None:
        history = TokenHistory(state.slots, state.vocabulary_size, state.device)
        self.table = history_fields(history)["history"]
        outputs = {"history": self.table, "counted": torch.zeros_like(state.text_lengths)}
        self._admission = outputs | {
            "output_bin_counts": state.output_counts,
            "prompt_bin_mask": state.prompt_bits,
            "prefill_len": prefill_len,
        }
        self._texts = outputs | {
            "all_token_ids": state.texts,
            "total_len": state.text_lengths,
            "is_penalised": is_penalised,
            "vocabulary_size": state.vocabulary_size,
        }
        self._last_batch: torch.Tensor | None = None
        # CUDA may wait for the GPU when it loads a kernel, so let that happen now.
        no_slot = torch.full((1,), -1, device=state.device)
        self.admit(no_slot)
        self.catch_up(no_slot)

    def admit(self, slots: torch.Tensor) -> None:
        """Start the histories of new requests, in one launch. Those that resume have output."""
        _ADMIT.launch(self._admission | {"slots": slots}, writes_ours=True)

    def catch_up(self, slots: torch.Tensor) -> None:
        """Count what these slots have emitted since they were last counted, in one launch."""
        _CATCH_UP.launch(self._texts | {"idx_mapping": slots}, writes_ours=True)
        self._last_batch = slots

    def count_the_step(self) -> None:
        """Catch up with the step that has just been verified, for its drafts to follow."""
        if self._last_batch is not None:
            self.catch_up(self._last_batch)
        self._last_batch = None
