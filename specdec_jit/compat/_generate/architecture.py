"""What the loop has to know about a transformers model, or the reason why it cannot run it."""

import inspect
import itertools
from typing import Any

import transformers as hf

FULL, SLIDING = "full_attention", "sliding_attention"

# One layer's fixed cost in a pass, as the number of weights that could be read in that time. A GPU
# reads faster, but is driven by the same Python.
_LAYER_COST = {"cpu": 2e6, "cuda": 5e8}


class Architecture:
    """`model` may be wrapped, as by torch.compile or PEFT."""

    def __init__(self, name: str, model: Any) -> None:
        inner = (m for m in getattr(model, "modules", tuple)() if isinstance(m, hf.PreTrainedModel))
        if (own := next(inner, None)) is None:
            raise TypeError(f"{name} must be a transformers model, got {type(model).__name__}")
        self.model: Any = own
        self.config = own.config.get_text_config()
        self.arguments = inspect.signature(own.forward).parameters
        self.window: int = getattr(self.config, "sliding_window", None) or 0
        usual = SLIDING if self.window else FULL
        self.attentions = set(getattr(self.config, "layer_types", None) or [usual])
        if problem := self._problem(model):
            raise ValueError(f"{name} is not supported by specdec_jit: {problem}")

    def cost(self) -> float:
        """What a pass over one token takes, in units that only serve to compare two models.

        It is not measured, as a seed could then not decide the text.
        """
        fixed = _LAYER_COST.get(self.model.device.type, _LAYER_COST["cuda"])
        return self.model.num_parameters() + self.config.num_hidden_layers * fixed

    def rope_limit(self, prompt: int, cached: int) -> tuple[int, str] | None:
        """How many positions keep the prompt's rotary frequencies, and the rope type.

        Past that, a pass takes its frequencies from its last position, so drafts would change the
        logits of the tokens before them.
        """
        given = getattr(self.config, "rope_parameters", None) or {}
        limits = []
        for own in (given, *(value for value in given.values() if isinstance(value, dict))):
            if "dynamic" in (kind := own.get("rope_type", "")):
                limits.append((self.config.max_position_embeddings, kind))
            elif kind == "longrope" and (cached or prompt) <= own[_ORIGINAL]:
                limits.append((own[_ORIGINAL], kind))
        return min(limits, default=None)

    def _problem(self, wrapped: Any) -> str | None:
        model, config = self.model, self.config
        if model.config.is_encoder_decoder:
            return "it is an encoder-decoder model"
        if getattr(model, "_is_stateful", False) or self.attentions - {FULL, SLIDING}:
            return "it has layers other than plain attention"
        if "position_ids" not in self.arguments or getattr(config, "alibi", False):
            return "it does not go by position_ids"
        if "use_cache" not in self.arguments and not hasattr(config, "use_cache"):
            return "it keeps no KV cache"
        if (attention := config._attn_implementation) not in ("sdpa", "eager", None):
            return f'attn_implementation="{attention}" takes no tree mask; load it with "sdpa"'
        if "local" in getattr(config, "attention_layers", ()):
            return "it has local attention, which goes by the cache's columns"
        # PEFT calls `generate` on the model inside, and lends that its own way to prepare inputs.
        lender = getattr(getattr(model, "prepare_inputs_for_generation", None), "__self__", None)
        for module in itertools.chain(wrapped.modules(), [lender]):
            if getattr(getattr(module, "active_peft_config", None), "is_prompt_learning", False):
                return "its PEFT adapter adds virtual tokens"
        return None


_ORIGINAL = "original_max_position_embeddings"


def check_tokenizers(target: Architecture, draft: Architecture) -> None:
    """Models of one family often pad their vocabularies differently, but share special tokens."""

    def special_ids(config: Any) -> set[Any]:
        ids = (getattr(config, name, None) for name in ("bos_token_id", "eos_token_id"))
        return {n for own in ids for n in (own if isinstance(own, list) else [own])} - {None}

    ours, theirs = special_ids(target.config), special_ids(draft.config)
    if (
        target.config.vocab_size != draft.config.vocab_size
        and ours
        and theirs
        and not ours & theirs
    ):
        raise ValueError(
            "the draft model has another tokenizer than the model: its vocabulary has"
            f" {draft.config.vocab_size} tokens, not {target.config.vocab_size}, and its special"
            f" ids are {sorted(theirs)}, not {sorted(ours)}"
        )
