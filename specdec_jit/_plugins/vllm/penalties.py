"""Keeps a `TokenHistory` in step with vLLM's texts, for the slots whose penalties we apply."""

from typing import Any

import torch

from ..._launch import launch
from ..._ops.history import TokenHistory, table_of


class Penalties:
    """vLLM's own counts are dense, so reading them would take longer than reading the logits."""

    def __init__(self, requests: Any, is_penalised: torch.Tensor) -> None:
        self._requests, self._size = requests, requests.vocab_size
        self.history = TokenHistory(requests.max_num_reqs, self._size, requests.device)
        self._texts = requests.all_token_ids.gpu
        self._counted = torch.zeros_like(requests.total_len.gpu)
        self._inputs = self._texts, requests.total_len.gpu, is_penalised, self._size

    def start(self, slot: int) -> None:
        """A request that resumes after preemption comes with some output."""
        prompt = int(self._requests.prompt_len.np[slot])
        length = int(self._requests.prefill_len.np[slot])
        text = self._texts[slot, :length]
        # A prompt can hold placeholders, such as those of images, that are in no vocabulary.
        text = text.where((text >= 0) & (text < self._size), -1)
        self.history.start(slot, text[:prompt], text[prompt:])
        self._counted[slot].fill_(length)

    def catch_up(self, slots: torch.Tensor) -> None:
        """Count what these slots have emitted since they were last counted, in one launch."""
        outputs = table_of(self.history), self._counted
        launch("vllm", "catch_up", (slots, *self._inputs), outputs, True)
