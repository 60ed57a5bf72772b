"""Decodes a batch from its prompts to its ends, each text at its own speed."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..._types.result import Finish, Status
from . import config
from .architecture import Architecture
from .call import BROKEN_LOGITS, Call, Step, cache_in
from .decoder import Decoder
from .drafting import drafter_for
from .edits import Edits
from .grammar import Grammar
from .lockstep import Lockstep
from .model import Model
from .text import Text


class Loop:
    def __init__(self, call: Call, target: Architecture) -> None:
        self._call, self._options, self._target = call, call.options, target
        self._cache, device = cache_in(call.inputs), call.model.device
        prompt, mask = call.ids.to(device), call.mask().to(device)

        processors, self._settings = config.split_filters(
            call.processors, bool(call.config.do_sample)
        )
        self._processors = [
            Grammar(own, len(prompt)) if Grammar.replaces(own) else own for own in processors
        ]
        self._grammars = tuple(own for own in self._processors if isinstance(own, Grammar))
        is_last = self._grammars and self._processors[-1] is self._grammars[-1]
        self._launch_grammar = self._processors.pop() if is_last else None
        self._criteria, stops, self._asked_length = config.split_criteria(
            call.criteria, call.config.max_length
        )
        self._edits = Edits(self._processors, stops, prompt)
        self._settings |= {"stop_tokens": prompt.new_tensor(stops), "seed": call.seed()}

        self._length = min(self._asked_length, (target.rope_limit(call) or self._asked_length) + 1)
        pad = next(token for token in (call.config.pad_token_id, *stops, 0) if token is not None)
        self._text = text = Text(prompt, mask, max(self._length, prompt.shape[1]), pad)
        drawing = call.options.drawing(call.config)
        drafter = drafter_for(call, target, text, drawing, self._grammars)
        model = Model(call.model, target, text, None, self._cache, call.config.prefill_chunk_size)
        self._decoder = Decoder(text, model, drafter)

    def run(self) -> Any:
        text, streamed = self._text, int(self._text.ends[0])
        budgets = (self._length - text.ends).clamp(min=0)
        is_stopped = torch.zeros_like(budgets, dtype=torch.bool)
        while any(on_host := budgets.tolist()):
            is_stopped |= self._step(budgets, on_host)
            budgets = (self._length - text.ends).masked_fill(is_stopped, 0)
            if self._options.streamer is not None:
                # As in `generate`, a streamer gets a column once every text has reached it.
                known = int(text.ends.where(budgets > 0, text.ends.max()).min())
                for column in text.between(streamed, known).cpu().T:
                    self._options.streamer.put(column)
                streamed = known
        call, ends, sequences = self._call, text.ends, text.even_out().to(self._call.ids.device)
        goes_on = self._length < self._asked_length and not is_stopped.all()
        is_wanted = call.config.return_dict_in_generate or hasattr(self._cache, "_is_user_defined")
        if self._cache is not None and (goes_on or is_wanted):
            self._decoder.target.hand_back(self._cache, ends)
        if goes_on:
            return Lockstep(self._rest(sequences), self._target, is_stopped).run()
        return call.finish(sequences, self._cache)

    def _rest(self, sequences: torch.Tensor) -> Call:
        """The call that continues the texts past the limit of their rotary frequencies."""
        call, text, whole = self._call, self._text, copy.copy(self._call.config)
        whole.prefill_chunk_size = None
        inputs = {"attention_mask": text.real.long(), "position_ids": text.positions}
        inputs = call.inputs | {name: own.to(sequences.device) for name, own in inputs.items()}
        options = replace(call.options, seed=self._settings["seed"])
        return replace(call, options=options, ids=sequences, config=whole, inputs=inputs)

    def _step(self, budgets: torch.Tensor, on_host: list[int]) -> torch.Tensor:
        """Return which texts have met a stop token or a criterion."""
        text, old_ends, on_step = self._text, self._text.ends, self._options.on_step
        settings: dict[str, Any] = (
            self._settings | {"offset": text.lengths()} | self._edits.minimum(old_ends)
        )
        proposal = self._decoder.propose(on_host, settings | self._edits.penalty())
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
        if any(status & Status.BAD_TARGET.value for status in result.status.tolist()):
            raise RuntimeError(BROKEN_LOGITS)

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
