"""transformers' own drafters, for one text: MTP, DFlash, early exit and other tokenizers.

They draft greedily and see none of the caller's processors, so they never decide a token.
"""

from typing import Any

import torch
import transformers as hf

from .call import Call
from .chain import Chain
from .text import Text
from .tree import Drafts, shape_of

_SWITCHES = "assistant_early_exit", "use_mtp", "speculation_type"
_SETTINGS = *_SWITCHES, "max_length", "eos_token_id", "pad_token_id"
_GEMMAS = "Gemma4Assistant", "Gemma4UnifiedAssistant"


def is_asked(call: Call) -> bool:
    options = call.options
    return not options.lookup(call.config) and (
        any(getattr(call.config, name, None) for name in _SWITCHES)
        or type(options.draft_model).__name__.startswith(_GEMMAS)
        or options.tokenizers is not None
    )


class Borrowed:
    """A `Drafter`. It makes the target's `chain`, from which some drafters read hidden states."""

    def __init__(self, call: Call, text: Text) -> None:
        settings = {name: getattr(call.config, name, None) for name in _SETTINGS}
        config = hf.GenerationConfig(**settings, do_sample=False, min_length=0)
        tokenizer, drafters = call.options.tokenizers or (None, None)
        self._source = call.model._get_candidate_generator(
            generation_config=config,
            input_ids=call.ids,
            inputs_tensor=call.ids,
            logits_processor=hf.LogitsProcessorList(),
            model_kwargs={},
            assistant_model=call.options.draft_model,
            target_tokenizer=tokenizer,
            assistant_tokenizer=drafters,
        )
        wanted = getattr(self._source, "model_kwargs_overrides", {})
        self.chain = Chain(call.model, call.config, call.inputs | wanted)
        self._text, self._accepted = text, 0

    def draft(self, budgets: list[int], settings: dict[str, Any]) -> Drafts:
        ids = self._text.ids[:, : int(self._text.ends[0])]
        longer, _ = self._source.get_candidates(
            ids,
            model_kwargs=self.chain.next_inputs(),
            model_outputs=self.chain.outputs,
            is_first_iteration=False,
            n_last_matches=self._accepted,
        )
        tokens = torch.cat([ids[:, -1:], longer[:, ids.shape[1] :].to(ids)], 1)
        return Drafts(shape_of((1,) * (tokens.shape[1] - 1), ids.device), tokens)

    def accept(self, path: torch.Tensor, root: torch.Tensor) -> None:
        self._accepted = path.shape[1] - 1
