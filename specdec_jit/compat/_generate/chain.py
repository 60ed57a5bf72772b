"""A model that is fed as transformers feeds it, with any inputs, cache and attention."""

import inspect
from typing import Any

import torch
import transformers as hf

from .architecture import Architecture
from .call import cache_in
from .text import Text
from .tree import Shape


class Chain:
    """All texts have the same length. Drafts are taken back by cropping the model's cache."""

    outputs: Any = None

    def __init__(self, model: Any, config: Any, inputs: dict[str, Any]) -> None:
        self._model, self._config = model, config
        self._inputs = [dict(inputs)]  # for each length that the texts may go back to
        self._length, self._is_recording = 0, False
        self._is_compiled = model._valid_auto_compile_criteria(inputs, config)
        self._call = model.get_compiled_call(config.compile_config) if self._is_compiled else model

    @property
    def cache(self) -> Any:
        return cache_in(self.outputs)

    def problem(self) -> str | None:
        """Why it cannot take drafts. Some caches know that only after the first pass."""
        if not self._inputs[-1]["use_cache"] or not _is_croppable(self.cache):
            return "has no cache that can take drafts back"
        return "is compiled for one token at a time" if self._is_compiled else None

    def next_inputs(self) -> dict[str, Any]:
        """The model's further arguments, for texts that are one token longer."""
        return self._model._update_model_kwargs_for_generation(self.outputs, dict(self._inputs[-1]))

    def feed(self, ids: torch.Tensor, drafts: int = 0) -> torch.Tensor:
        """Return the logits of up to `drafts + 1` last tokens. The drafts can be taken back."""
        count, self._length = ids.shape[1] - self._length, ids.shape[1]
        if self.outputs is None:
            return self._prefill(ids).logits[:, -1:]
        for _ in range(count):
            self._inputs.append(self.next_inputs())
        if (drafts or count > 1) and not self._is_recording:
            self._record(count)
        new = count if self._inputs[-1]["use_cache"] else None
        inputs = self._model.prepare_inputs_for_generation(
            ids, next_sequence_length=new, **self._inputs[-1]
        )
        if "logits_to_keep" in inputs:
            inputs["logits_to_keep"] = drafts + 1
        self.outputs = self._call(**inputs, return_dict=True)
        return self.outputs.logits[:, -drafts - 1 :]

    def keep(self, length: int) -> None:
        """Take back what was fed past that length."""
        surplus = max(self._length - length, 0)
        self._inputs, self._length = [self._inputs[-1 - surplus]], self._length - surplus
        if self._is_recording:
            self.cache.crop(-surplus)
            for layer in self.cache.layers:
                layer.record_past = False
            self._is_recording = False

    def _prefill(self, ids: torch.Tensor) -> Any:
        model, given = self._model, cache_in(self._inputs[0])
        self.outputs = model._prefill(ids, self._config, self._inputs[0])
        is_checkpointed = model.training and model.is_gradient_checkpointing
        if is_checkpointed and isinstance(given, hf.Cache) and not given.get_seq_length():
            raise ValueError(
                f"gradient checkpointing keeps {type(model).__name__} from using its KV cache in"
                " training mode: call model.eval()"
            )
        return self.outputs

    def _record(self, states: int) -> None:
        """Recurrent layers then keep the state after each token. Some go on from their last state
        only for the tokens that they record."""
        activate, self._is_recording = self.cache.activate_past_recording, True
        has_states = bool(inspect.signature(activate).parameters)
        activate(**{"recurrent_states_to_keep": states} if has_states else {})


def _is_croppable(cache: Any) -> bool:
    """A model's own kind of layer may inherit a `crop` that misses its further state."""
    return getattr(cache, "is_croppable", False) and all(
        kind.__module__ == hf.Cache.__module__ or "crop" in vars(kind)
        for kind in map(type, cache.layers)
    )


class DraftChain:
    """Stands in for a `Model` where a draft model takes no tree."""

    def __init__(self, parts: Architecture, text: Text, chunk: int | None) -> None:
        self._text, self._model, end = text, parts.model, int(text.ends[0])
        self._last_id = parts.model.get_input_embeddings().weight.shape[0] - 1
        inputs: dict[str, Any] = {"use_cache": True, "attention_mask": text.real[:, :end].long()}
        optional = {"position_ids": text.positions[:, :end], "logits_to_keep": 1}
        inputs |= {name: value for name, value in optional.items() if name in parts.arguments}
        self._ids = self._own(text.ids[:, :end])
        moved = {k: v.to(self._ids.device) for k, v in inputs.items() if torch.is_tensor(v)}
        config, inputs = hf.GenerationConfig(prefill_chunk_size=chunk), inputs | moved
        parts.model._prepare_cache_for_generation(config, inputs, None, len(text.ids), end)
        self.chain = Chain(parts.model, config, inputs)
        self.chain.feed(self._ids)

    def feed(self, tokens: torch.Tensor, shape: Shape, nodes: range) -> torch.Tensor:
        end = int(self._text.ends[0])
        if is_draft := nodes.start > 0:
            self._ids = torch.cat([self._ids, self._own(tokens)], 1)
        else:
            self._ids = self._own(self._text.ids[:, :end])
        if any(self.chain.cache.is_sliding):  # some releases need a crop after each pass
            self.chain.keep(end)
        return self.chain.feed(self._ids, int(is_draft))[:, -1:].to(tokens.device, torch.float32)

    def keep(self, path: torch.Tensor, root: torch.Tensor) -> None:
        self.chain.keep(int(self._text.ends[0]) - 1)

    def _own(self, ids: torch.Tensor) -> torch.Tensor:
        return ids.clamp(0, self._last_id).to(self._model.device)
