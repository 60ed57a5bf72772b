"""What the loops have to know about a transformers model."""

import inspect
import itertools
from typing import Any

import transformers as hf

from .cache import PLAIN_LAYERS
from .call import Call

FULL, SLIDING = "full_attention", "sliding_attention"
# Nothing in their configurations shows that a token's logits depend on the rest of its pass.
_ONE_TOKEN_AT_A_TIME = "cpmant", "moshi", "prophetnet"

# One layer's fixed cost in a pass, as the number of weights that could be read in that time. A GPU
# reads faster, but is driven by the same Python.
_LAYER_COST = {"cpu": 2e6, "cuda": 5e8}


class Architecture:
    """`model` may be wrapped, as by torch.compile or PEFT.

    `chain_problem` says why it can take no drafts, and `tree_problem` why a `Model` cannot run it.
    """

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
        self.positions: int | None = getattr(self.config, "max_position_embeddings", None)
        self.chain_problem = self._chain_problem(model)
        self.tree_problem = self.chain_problem or self._tree_problem()

    def cost(self) -> float:
        """What a pass over one token takes, in units that only serve to compare two models.

        It is not measured, as a seed could then not decide the text.
        """
        fixed = _LAYER_COST.get(self.model.device.type, _LAYER_COST["cuda"])
        return self.model.num_parameters() + self.config.num_hidden_layers * fixed

    def rope_limit(self, call: Call) -> int | None:
        """How many positions keep the prompt's rotary frequencies, if there is a limit.

        Past that, a pass takes its frequencies from its last position, so drafts would change the
        logits of the tokens before them.
        """
        given = getattr(self.config, "rope_parameters", None) or {}
        limits = []
        for own in (given, *(value for value in given.values() if isinstance(value, dict))):
            if "dynamic" in (kind := own.get("rope_type", "")):
                limits.append(self.config.max_position_embeddings)
            elif kind == "longrope":
                known = call.cached() or int(call.mask().sum(1).max())
                limits += [own[_ORIGINAL]] * (known <= own[_ORIGINAL])
        if limits and call.inputs.get("inputs_embeds") is not None:
            return 0  # the columns of the ids are not their positions
        return min(limits, default=None)

    def _chain_problem(self, wrapped: Any) -> str | None:
        model = self.model
        if model.config.is_encoder_decoder:
            return "is an encoder-decoder"
        if self.config.model_type in _ONE_TOKEN_AT_A_TIME:
            return "gives other logits in a pass over several tokens"
        if "use_cache" not in self.arguments and not hasattr(self.config, "use_cache"):
            return "keeps no KV cache"
        # PEFT calls `generate` on the model inside, and lends that its own way to prepare inputs.
        lender = getattr(getattr(model, "prepare_inputs_for_generation", None), "__self__", None)
        for module in itertools.chain(wrapped.modules(), [lender]):
            if getattr(getattr(module, "active_peft_config", None), "is_prompt_learning", False):
                return "has a PEFT adapter that adds virtual tokens"
        return None

    def _tree_problem(self) -> str | None:
        model, config = self.model, self.config
        if (
            getattr(model, "_is_stateful", False)
            or self.attentions - {FULL, SLIDING}
            or not model._supports_default_dynamic_cache()
            or not all(map(self._is_plain, hf.DynamicCache(config=config).layers))
        ):
            return "has layers other than plain attention"
        if "position_ids" not in self.arguments or getattr(config, "alibi", False):
            return "does not go by position_ids"
        if (attention := config._attn_implementation) not in ("sdpa", "eager", None):
            return f'has attn_implementation="{attention}", which takes no tree mask'
        if "local" in getattr(config, "attention_layers", ()):
            return "has local attention, which goes by the cache's columns"
        if model.training and model.is_gradient_checkpointing:
            return "is in training mode, with gradient checkpointing"
        return None

    def _is_plain(self, layer: Any) -> bool:
        window = getattr(layer, "sliding_window", self.window)
        return type(layer) in PLAIN_LAYERS and window == self.window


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
            f" ids are {sorted(theirs)}, not {sorted(ours)}. Pass tokenizer and assistant_tokenizer"
        )
