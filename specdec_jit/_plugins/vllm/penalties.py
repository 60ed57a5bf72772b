"""Keeps a `TokenHistory` in step with vLLM's texts, for the slots whose penalties we apply."""

import torch

from ..._launch import launch
from ..._ops.history import TokenHistory, table_of
from .port import State


class Penalties:
    """vLLM's own counts are dense, so reading them would take longer than reading the logits."""

    def __init__(self, state: State, is_penalised: torch.Tensor, prefill_len: torch.Tensor) -> None:
        self.history = TokenHistory(state.slots, state.vocabulary_size, state.device)
        self._outputs = table_of(self.history), torch.zeros_like(state.text_lengths)
        self._dense = state.output_counts, state.prompt_bits, prefill_len
        self._texts = state.texts, state.text_lengths, is_penalised, state.vocabulary_size
        # CUDA may wait for the GPU when it loads a kernel, so let that happen now.
        no_slot = torch.full((1,), -1, device=state.device)
        self.admit(no_slot)
        self.catch_up(no_slot)

    def admit(self, slots: torch.Tensor) -> None:
        """Start the histories of new requests, in one launch. Those that resume have output."""
        launch("vllm", "admit", (slots, *self._dense), self._outputs, True)

    def catch_up(self, slots: torch.Tensor) -> None:
        """Count what these slots have emitted since they were last counted, in one launch."""
        launch("vllm", "catch_up", (slots, *self._texts), self._outputs, True)
