"""The hooks. Each gets SGLang's own function first, and calls it for a step it cannot serve."""

from collections.abc import Callable
from itertools import product
from typing import Any

import torch

from ..._launch.supplier import warm_up
from ..._ops.drafter_heads import Heads
from ..._ops.history import TokenHistory
from ..._types.history import history_fields
from ..._types.probs import SparseProbs
from . import edits
from .port import Call, Release, Server, Stages, share_with_other_ranks
from .step import Faults, block_outputs, tree_outputs, verify

Stock = Callable[..., Any]


class Plugin:
    def __init__(self, release: Release) -> None:
        self.release, self.is_active = release, False
        self.faults: Faults | None = None
        self.heads: Heads | None = None
        self._postponed: Stages | None = None

    def warm_up(self, server: Server) -> None:
        """Make a call of each kind that this server needs."""
        size, device, rule = server.vocabulary_size, server.device, {"rule": server.rule()}
        logits, q = torch.zeros(2, size, device=device), torch.ones(1, 1, size, device=device)
        ids = torch.zeros(1, 2, dtype=torch.int64, device=device)
        kinds = server.kinds_of_drafts()
        links = (ids.new_tensor([[1, -1]]), ids - 1) if "tree" in kinds else None
        sampled: dict[str, list[dict[str, Any]]] = {
            "sampled chain": [{"draft_probs": q}],
            "selector": [{"draft_probs": SparseProbs(ids[:, None, :1], q[..., :1])}],
            "dspark": [{"draft_logits": q}, {"draft_logits": q.bfloat16()}],
        }
        draftings = [{}, *(own | rule for kind in kinds for own in sampled.get(kind, ()))]
        penalised = {"presence_penalty": 1} | history_fields(TokenHistory(1, size, device))
        self.faults = Faults(logits.device)
        with warm_up():
            for drafting, settings in product(draftings, ({}, {"top_k": 2}, penalised)):
                seeded = settings | {"seed": 0, "offset": 0}
                result = verify(Call(logits, ids, seeded, drafting, links))
                tree_outputs(result, 2, self.faults)

    def run_stages(self, stock: Stock, *args: Any, **keywords: Any) -> Any:
        stages = self.release.stages(args, keywords) if self.is_active else None
        if stages is None:
            return stock(*args, **keywords)
        edits.apply_what_cannot_wait(stages)
        self._postponed = stages
        return stages.result

    def accept(self, name: str, stock: Stock, *args: Any, **keywords: Any) -> Any:
        stages, self._postponed = self._postponed, None
        call = self.release.accept(name, args, keywords) if self.is_active else None
        if call is None or self.faults is None:
            if stages is not None:
                edits.apply_the_rest(stages, self.release.logits_of(name, args, keywords))
            return stock(*args, **keywords)
        result = verify(call if stages is None else edits.with_the_rest(stages, call))
        if not call.depths:
            return block_outputs(result, call.most_tokens, self.faults)[: 2 + call.counts_trimmed]
        buffer, outputs = tree_outputs(result, call.depths, self.faults)
        if torch.is_tensor(call.settings["temperature"]):  # that is, some request samples
            share_with_other_ranks(buffer)
        return outputs

    def commit(self, stock: Stock, *args: Any, **keywords: Any) -> Any:
        """Unlike an accept, this is never captured in a graph."""
        if self._postponed is not None:
            raise RuntimeError(
                "specdec_jit was to apply this step's penalties and grammars, but other code has "
                "accepted the drafts without them. Unset SPECDEC_JIT_PLUGIN for this model."
            )
        if self.is_active and self.faults is not None:
            self.faults.report()
        if self.heads is not None:
            self.heads.note_step()
        return stock(*args, **keywords)
