"""The hooks. Each gets SGLang's own function first, and calls it for a step it cannot serve."""

from collections.abc import Callable
from itertools import product
from typing import Any

import torch

from ..._launch.supplier import warm_up
from ..._ops.drafter_heads import Heads
from ..._ops.history import TokenHistory
from ..._types.history import history_fields
from ..._types.logprobs import Logprobs
from ..._types.probs import SparseProbs
from ..._types.result import VerifyResult
from ..core.counters import ENGINE, MIXED, PLUGIN, Counters
from . import edits
from .drafts import Drafter, is_captured
from .logprobs import can_be_scored, scores_of
from .port import (
    Call,
    Committed,
    Release,
    Scores,
    Scoring,
    Server,
    Stages,
    StepLogits,
    Wanted,
    share_with_other_ranks,
)
from .step import Faults, block_outputs, tree_outputs, verify

Stock = Callable[..., Any]


def _one_list(device: str) -> SparseProbs:
    probs = torch.ones(1, 1, 1, device=device)
    return SparseProbs(torch.zeros_like(probs, dtype=torch.int64), probs)


class Plugin:
    def __init__(self, release: Release) -> None:
        self.release, self.is_active = release, False
        self.faults: Faults | None = None
        self.heads: Heads | None = None
        self.drafter: Drafter | None = None
        self.scoring: Scoring | None = None
        self.counters = Counters()
        self.narrow_dtype: torch.dtype | None = None  # of the logits that we keep from widening
        self._logits, self._bias_lists = StepLogits(), edits.BiasLists()
        self._wanted: Wanted | None = None  # this step's log-probabilities, if we can give them
        self._scores: Scores | None = None
        self._postponed: Stages | None = None
        self._has_served: bool | None = None  # this step, or None if it has reached no hook
        self._is_edited = False  # whether SGLang has edited this step's logits
        self._is_in_graphs = False  # whether SGLang's post-verify graphs hold our accept

    def warm_up(self, server: Server) -> None:
        """Make a call of each kind that this server needs."""
        size, device, rule = server.vocabulary_size, server.device, {"rule": server.rule()}
        q = torch.ones(1, 1, size, device=device)
        sampled: dict[str, list[dict[str, Any]]] = {
            "sampled chain": [{"draft_probs": q}],
            "selector": [{"draft_probs": _one_list(device)}],
            "dspark": [{"draft_logits": q}, {"draft_logits": q.bfloat16()}],
        }
        kinds = server.kinds_of_drafts()
        self.faults = Faults(q.device)
        self._verify_each(server, [{}, *(own | rule for k in kinds for own in sampled.get(k, ()))])

    def warm_up_drafts(self, drafter: Drafter, server: Server) -> None:
        drafter.warm_up(server.vocabulary_size)
        tuner = {"tuner": drafter.teacher.tuner}
        self._verify_each(
            server, [tuner | {"draft_probs": _one_list(server.device), "rule": "block"}]
        )

    def _verify_each(self, server: Server, draftings: list[dict[str, Any]]) -> None:
        size, device = server.vocabulary_size, server.device
        rows = [torch.zeros(2, size, device=device)]
        rows += [rows[0].to(self.narrow_dtype)] if self.narrow_dtype else []
        ids = torch.zeros(1, 2, dtype=torch.int64, device=device)
        links = (ids.new_tensor([[1, -1]]), ids - 1) if "tree" in server.kinds_of_drafts() else None
        penalised = {"presence_penalty": 1} | history_fields(TokenHistory(1, size, device))
        assert self.faults is not None
        with warm_up():
            for logits, drafting, settings in product(
                rows, draftings, ({}, {"top_k": 2}, penalised)
            ):
                call = Call(logits, ids, settings | {"seed": 0, "offset": 0}, drafting, links)
                tree_outputs(verify(call), 2, self.faults)
                if self.scoring is not None and can_be_scored(call):
                    verify(call, Logprobs(1))

    def adjust(self, stock: Stock, step: Any, *args: Any, **keywords: Any) -> Any:
        """A step begins here."""
        scoring = self.scoring if self.is_active else None
        self._wanted, self._scores = scoring.wanted_in(step) if scoring else None, None
        if self.narrow_dtype is not None:
            self._logits = StepLogits(args[0])
        return stock(step, *args, **keywords)

    def run_stages(self, stock: Stock, *args: Any, **keywords: Any) -> Any:
        stages = self.release.stages(args, keywords, self._logits) if self.is_active else None
        if stages is None:
            self._is_edited = True
            return self._logits.call(stock, *args, **keywords)
        edits.apply_what_cannot_wait(stages)
        self._postponed, self._is_edited = stages, stages.has_edited
        return stages.logits, stages.info

    def accept(self, name: str, stock: Stock, *args: Any, **keywords: Any) -> Any:
        stages, self._postponed = self._postponed, None
        call = self.release.accept(name, args, keywords) if self.is_active else None
        self._has_served, self._scores = call is not None, None
        if call is None or self.faults is None:
            if stages is not None:
                edits.apply_the_rest(stages)
            return self._logits.call(stock, *args, **keywords)
        if self.drafter is not None:
            call = self.drafter.with_q(call, has_edits=stages is not None)
        option = self._logprobs_for(call, name, args, keywords)
        if stages is not None:
            # Only our scaled log-probabilities see the edits of our launch.
            if stages.has_logprobs and not (option and option.of == "scaled"):
                edits.apply_the_rest(stages)
            call = edits.with_the_rest(stages, call, self._bias_lists)
            self._is_edited = stages.has_edited
        result = verify(call, option or False)
        outputs = self._outputs_of(result, call, self.faults)
        if option:
            self._scores = scores_of(result, call)
        return outputs

    def _outputs_of(self, result: VerifyResult, call: Call, faults: Faults) -> tuple[Any, ...]:
        if not call.depths:
            return block_outputs(result, call.most_tokens, faults)[: 2 + call.counts_trimmed]
        self._is_in_graphs = self._is_in_graphs or is_captured(call.logits)
        buffer, outputs = tree_outputs(result, call.depths, faults)
        if torch.is_tensor(call.settings["temperature"]):  # that is, some request samples
            share_with_other_ranks(buffer)
        return outputs

    def _logprobs_for(self, call: Call, *given: Any) -> Logprobs | None:
        """A graph is replayed for other steps, so its log-probabilities stay with SGLang."""
        wanted = self._wanted
        if wanted is None or is_captured(call.logits) or not can_be_scored(call):
            return None
        is_the_step = self.release.sampling_info_of(*given) is wanted.sampling_info
        return wanted.option if is_the_step else None

    def commit(self, stock: Stock, step: Any, *args: Any, **keywords: Any) -> Any:
        """Unlike an accept, this is never captured in a graph."""
        if self._postponed is not None:
            raise RuntimeError(
                "specdec_jit was to apply this step's penalties and grammars, but other code has "
                "accepted the drafts without them. Unset SPECDEC_JIT_PLUGIN for this model."
            )
        wanted, scores, self._wanted, self._scores = self._wanted, self._scores, None, None
        committed = Committed.of(step)
        if self.is_active and self.faults is not None:
            self.faults.report()
            self._count(committed, scores is not None)
        if self.drafter is not None:
            self.drafter.forget_step()
        if self.heads is not None:
            self.heads.note_step()
        logits, self._logits = self._logits, StepLogits()
        if wanted is not None and scores is not None:
            return wanted.commit(scores, stock, step, *args, **keywords)
        if committed.has_logprobs:
            return logits.call(stock, step, *args, **keywords)
        return stock(step, *args, **keywords)

    def forget_route(self) -> None:
        self._has_served, self._is_edited = None, False

    def _count(self, step: Committed, is_scored: bool) -> None:
        is_replayed = self._has_served is None and self._is_in_graphs and not step.is_block
        ours = MIXED if self._is_edited or (step.has_logprobs and not is_scored) else PLUGIN
        self.counters.add(ours if self._has_served or is_replayed else ENGINE, step.requests)
        self.forget_route()
