"""Decodes a batch from its prompts to its ends."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from transformers.generation import GenerateDecoderOnlyOutput

from ..._types.result import Finish, Status, VerifyResult
from . import config
from .architecture import Architecture, check_tokenizers
from .decoder import Decoder
from .drafters import Drafter, ModelDrafter
from .edits import Edits
from .grammar import Grammar
from .head import with_draft_head
from .lengths import Costs, Length
from .lookup import Lookup
from .model import Model
from .options import CACHE_NAMES, Options, attention_mask, check_config
from .text import Text


@dataclass(frozen=True)
class Step:
    """What one pass of the target added to each text."""

    tokens: torch.Tensor
    """int32 [B, columns]: the new tokens, then -1."""
    logprobs: torch.Tensor
    """float32, like `tokens`: as in `VerifyResult`."""
    _verify: Callable[..., VerifyResult] | None = field(default=None, repr=False)
    """Judges the step's drafts again. It holds their logits, so it lasts only for the callback."""


class Loop:
    """Making one checks the call. The arguments after `options` come from `model.generate`."""

    def __init__(
        self,
        options: Options,
        model: Any,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> None:
        check_config(generation_config)
        self._options, self._config, self._home = options, generation_config, input_ids.device
        self._cache_name = next((n for n in CACHE_NAMES if model_kwargs.get(n) is not None), None)
        self._cache: Any = model_kwargs.get(self._cache_name or "")
        cached = 0 if self._cache is None else int(self._cache.get_seq_length())
        target = Architecture("the model", model)
        prompt = input_ids.to(model.device)
        mask = attention_mask(input_ids, model_kwargs, cached).to(model.device)

        self._processors, self._settings = config.split_processors(
            logits_processor, bool(generation_config.do_sample), len(prompt)
        )
        self._grammars = tuple(own for own in self._processors if isinstance(own, Grammar))
        is_last = self._grammars and self._processors[-1] is self._grammars[-1]
        self._launch_grammar = self._processors.pop() if is_last else None
        self._criteria, stops, self._asked_length = config.split_criteria(
            stopping_criteria, generation_config.max_length
        )
        self._edits = Edits(self._processors, stops, prompt)
        seed = int(torch.randint(2**63 - 1, ())) if options.seed is None else options.seed
        self._settings |= {"stop_tokens": prompt.new_tensor(stops), "seed": seed}

        longest, self._length, self._rope = int(mask.sum(1).max()), self._asked_length, None
        if limit := target.rope_limit(longest, cached):
            self._rope = limit
            self._length = min(self._length, prompt.shape[1] - longest + limit[0] + 1)
        pad = next(
            token for token in (generation_config.pad_token_id, *stops, 0) if token is not None
        )
        self._text = text = Text(prompt, mask, max(self._length, prompt.shape[1]), pad)
        last = int(text.positions.max()) - 1  # the token in the last column is never fed
        drafter = self._drafter_for(target, last)
        self._decoder = Decoder(text, Model(model, target, text, last, self._cache), drafter)

    def run(self) -> Any:
        text, streamed = self._text, int(self._text.ends[0])
        budgets = (self._length - text.ends).clamp(min=0)
        is_stopped = torch.zeros_like(budgets, dtype=torch.bool)
        while budgets.any():
            is_stopped |= self._step(budgets)
            budgets = (self._length - text.ends).masked_fill(is_stopped, 0)
            if self._options.streamer is not None:
                # As in `generate`, a streamer gets a column once every text has reached it.
                known = int(text.ends.where(budgets > 0, text.ends.max()).min())
                for column in text.between(streamed, known).cpu().T:
                    self._options.streamer.put(column)
                streamed = known
        if self._rope and self._length < self._asked_length and not is_stopped.all():
            raise ValueError(
                f'the model\'s rope_type "{self._rope[1]}" changes its rotary frequencies past'
                f" {self._rope[0]} positions, which specdec_jit cannot follow, and a text is longer"
            )
        return self._result()

    def _drafter_for(self, target: Architecture, last_position: int) -> Drafter:
        options, text = self._options, self._text
        drawing, lookup = options.drawing(self._config), options.lookup(self._config)
        if lookup or options.draft_model is None:
            return Lookup(
                text, *lookup or (0, 1), [Length(Costs.on(text.ids.device)) for _ in text.ids]
            )
        draft = Architecture("draft_model", options.draft_model)
        check_tokenizers(target, draft)
        positions = getattr(draft.config, "max_position_embeddings", None) or last_position + 1
        costs = Costs.on(text.ids.device, draft.cost() / target.cost())
        # Fixed drafts never change the text. A grammar may allow none of a head's best tokens.
        model = options.draft_model
        if model is draft.model and not drawing.samples() and not self._grammars:
            model = with_draft_head(model)
        return ModelDrafter(
            Model(model, draft, text, min(last_position, positions - 1)),
            text,
            min(target.config.vocab_size, draft.config.vocab_size),
            drawing,
            [Length(costs) for _ in text.ids] if options.drafts is None else None,
            self._grammars,
            drawing.tuner(len(text.ids), text.ids.device) if options.seed is None else None,
        )

    def _step(self, budgets: torch.Tensor) -> torch.Tensor:
        """Return which texts have met a stop token or a criterion."""
        text, old_ends, on_step = self._text, self._text.ends, self._options.on_step
        settings: dict[str, Any] = (
            self._settings | {"offset": text.lengths()} | self._edits.minimum(old_ends)
        )
        proposal = self._decoder.propose(budgets.tolist(), settings | self._edits.penalty())
        size = proposal.target_logits.shape[-1]
        if self._processors:
            logits = config.process(self._processors, proposal, text, budgets)
            proposal = replace(proposal, target_logits=logits)
        if self._launch_grammar:
            mask = self._launch_grammar.bitmask(proposal.drafts, size=size)
            proposal = replace(proposal, token_bitmask=mask)
        self._edits.start_history(size)
        settings |= self._edits.penalty() | {"max_tokens": budgets}
        verify = partial(proposal.verify, rule=self._options.rule, **settings)
        result = verify(logprobs=on_step is not None)
        if (result.status & Status.BAD_TARGET.value).any():
            raise RuntimeError("the model's logits hold a NaN or +inf, or allow no token")

        self._decoder.accept(result)
        assert result.finish is not None
        is_stopped = result.finish == Finish.STOP.value
        if self._criteria:
            is_stopped |= config.stop(self._criteria, text, old_ends)
        if on_step is not None:
            assert result.logprobs is not None
            kept = text.columns(old_ends, result.tokens.shape[1]) < text.ends[:, None]
            step = Step(result.tokens.where(kept, -1), result.logprobs.where(kept, 0), verify)
            on_step(step)
            object.__setattr__(step, "_verify", None)
        self._edits.count(result.tokens)
        for grammar in self._grammars:
            grammar.accept(result.tokens)
        return is_stopped

    def _result(self) -> Any:
        ends, as_dict = self._text.ends, self._config.return_dict_in_generate
        sequences = self._text.even_out().to(self._home)
        if self._cache is not None and (as_dict or getattr(self._cache, "_is_user_defined", False)):
            self._decoder.target.hand_back(self._cache, ends)
        cache = {self._cache_name: self._cache} if self._cache_name else {}
        return GenerateDecoderOnlyOutput(sequences=sequences, **cache) if as_dict else sequences
