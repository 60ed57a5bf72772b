"""Decodes one column at a time, with the calls to processors and criteria of plain `generate`.

A pass also runs over the drafts. Its next row is used only if every text has just drawn its draft.
Each token is drawn as it would be without drafts, so neither they nor other texts can change it.
"""

from typing import Any

import torch
import transformers as hf

from ..._ops.verify import verify_chain
from ..._types.result import Status
from ..._types.sampling import Sampling
from . import borrowed, config
from .architecture import Architecture
from .call import BROKEN_LOGITS, Call, Step, log_no_drafts
from .chain import Chain
from .drafters import Drafter
from .drafting import NoDrafts, drafter_for
from .text import Text


class Lockstep:
    """`is_finished` is given where another loop has begun the texts."""

    def __init__(
        self, call: Call, target: Architecture, is_finished: torch.Tensor | None = None
    ) -> None:
        self._call, self._ids, device = call, call.ids, call.model.device
        none = call.ids.new_zeros(len(call.ids), dtype=torch.bool)
        self._is_finished = none if is_finished is None else is_finished.to(none)
        self._pads = any(hasattr(criterion, "eos_token_id") for criterion in call.criteria)
        self._kept: dict[str, tuple[Any, ...]] = dict.fromkeys(call.outputs(), ())

        samples = bool(call.config.do_sample)
        processors, filters = config.split_filters(call.processors, samples)
        self._drafts_settings = filters | {"seed": call.seed()}
        if "scores" in self._kept:
            processors, filters = call.processors, {"temperature": float(samples)}
        self._processors = hf.LogitsProcessorList(processors)
        self._settings = filters | {"seed": self._drafts_settings["seed"]}

        # No pass with drafts goes past this length. The last token is never fed.
        length = config.split_criteria(call.criteria, call.config.max_length)[2]
        self._longest_fed = min(length - 1, target.rope_limit(call) or length)
        width = max(length, call.ids.shape[1] + 1)
        self._text = Text(call.ids.to(device), call.mask().to(device), width, 0)
        self._offset = self._text.lengths() - call.ids.shape[1]
        self._chain = Chain(call.model, call.config, call.inputs)
        self._drafter: Drafter | None = None
        self._drawing = call.options.drawing(call.config).in_lockstep()
        if call.options.has_drafter(call.config) or borrowed.is_asked(call):
            try:
                self._drafter = self._drafter_for(target)
            except NoDrafts as reason:
                log_no_drafts(str(reason))

    def run(self) -> Any:
        drafts = self._ids[:, :0]
        is_done = self._step(drafts)
        if self._drafter is not None and (problem := self._chain.problem()):
            self._drafter = None
            log_no_drafts(f"the model {problem}")
        while not is_done:
            is_done = self._step(self._drafts())
        return self._call.finish(self._ids, self._chain.cache, **self._kept)

    def _drafter_for(self, target: Architecture) -> Drafter:
        call = self._call
        if problem := target.chain_problem:
            raise NoDrafts(f"the model {problem}")
        if self._kept.keys() - {"scores", "logits"}:
            raise NoDrafts("attentions and hidden states are returned for one token at a time")
        if self._longest_fed <= call.ids.shape[1] < self._text.ids.shape[1] - 2:
            raise NoDrafts("from this length on, the rotary frequencies change with the length")
        if not borrowed.is_asked(call):
            return drafter_for(call, target, self._text, self._drawing)
        if (
            len(call.ids) > 1
            or not call.ids.numel()
            or call.cached()
            or call.config.prefill_chunk_size
        ):
            raise NoDrafts("transformers' drafters take one text, whose ids are read in one pass")
        drafter = borrowed.Borrowed(call, self._text)
        self._chain = drafter.chain
        return drafter

    def _drafts(self) -> torch.Tensor:
        """As many as all texts have. One that has ended is known to go on with padding."""
        ids, room = self._ids, self._longest_fed - self._ids.shape[1]
        if self._drafter is None or room <= 0:
            return ids[:, :0]
        is_padded = self._is_finished & self._pads
        settings = self._drafts_settings | {"offset": self._offset + ids.shape[1]}
        budgets = [0 if own else room + 1 for own in is_padded.tolist()]
        drafts = self._drafter.draft(budgets, settings | {"draft_invariant": True})
        tokens = drafts.tokens[:, 1 : room + 1].to(ids)
        if not tokens.shape[1]:
            return tokens
        count = int(((tokens >= 0) | is_padded[:, None]).all(0).cumprod(0).sum())
        return self._padded(tokens[:, :count])

    def _step(self, drafts: torch.Tensor) -> bool:
        """Run the target once, and return whether all texts have ended."""
        start, count, emitted = self._ids.shape[1], drafts.shape[1], []
        logits = self._chain.feed(torch.cat([self._ids, drafts], 1) if count else self._ids, count)
        for column in range(count + 1):
            emitted.append(self._emit(logits[:, column]))
            is_done = bool(self._is_finished.all())
            if is_done or column == count or not torch.equal(self._ids[:, -1], drafts[:, column]):
                break
        self._chain.keep(self._ids.shape[1] - 1)
        if self._drafter is not None and not is_done:
            text, root = self._text, self._text.ends - 1
            text.ids[:, start : self._ids.shape[1]] = self._ids[:, start:]
            text.ends = text.ends + len(emitted)
            self._drafter.accept(text.columns(torch.zeros_like(root), len(emitted)), root)
        if self._call.options.on_step is not None:
            tokens, logprobs = map(torch.hstack, zip(*emitted, strict=True))
            self._call.options.on_step(Step(tokens, logprobs))
        return is_done

    def _emit(self, logits: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Add a token to each text. Return the fields of a `Step`, if those are wanted."""
        call, ids, was_finished = self._call, self._ids, self._is_finished
        logits = logits.to(ids.device, torch.float32, copy=True)
        scores = self._processors(ids, logits)
        outputs = {"scores": scores, "logits": logits}
        for name in self._kept:
            self._kept[name] += (
                outputs[name] if name in outputs else self._chain.outputs.get(name),
            )

        result = verify_chain(
            scores[:, None].to(self._offset.device, torch.float32),
            self._text.ids[:, :0],
            sampling=Sampling(**self._settings, offset=self._offset + ids.shape[1]),
            rule=call.options.rule,
            logprobs=call.options.on_step is not None,
        )
        flags = zip(result.status.tolist(), was_finished.tolist(), strict=True)
        if any(status & Status.BAD_TARGET.value and not is_over for status, is_over in flags):
            raise RuntimeError(BROKEN_LOGITS)
        tokens = self._padded(result.tokens.to(ids))
        self._ids = torch.cat([ids, tokens], 1)
        self._is_finished = was_finished | call.criteria(self._ids, self._kept.get("scores")).bool()
        if call.options.streamer is not None:
            call.options.streamer.put(tokens[:, 0].cpu())
        if result.logprobs is None:
            return ()
        is_over = was_finished.to(result.tokens.device)[:, None]
        return result.tokens.masked_fill(is_over, -1), result.logprobs.masked_fill(is_over, 0)

    def _padded(self, tokens: torch.Tensor) -> torch.Tensor:
        if not self._pads:
            return tokens
        pad = self._call.config._pad_token_tensor.to(tokens)
        return tokens.where(~self._is_finished[:, None], pad)
