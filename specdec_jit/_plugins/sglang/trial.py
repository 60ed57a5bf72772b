"""Gives the made-up steps of core/trial.py to SGLang's functions, without and with the plugin."""

import functools
from unittest import mock

import torch

from ..._launch.supplier import warm_up
from ..core.trial import OUTPUT, PROMPT, Outcome, Step, Trial
from .accepts import Plugin
from .port import MadeUp, Server

_SAMPLED = "sampled chain", "selector", "dspark"


def compare(plugin: Plugin, server: Server) -> None:
    """Raises `Unsupported` if the two differ."""
    like = torch.empty(server.vocabulary_size, device=server.device, dtype=torch.float32)
    with warm_up(), torch.random.fork_rng([like.device] if like.is_cuda else []):
        torch.manual_seed(0)
        for kind in server.kinds_of_drafts():
            run = functools.partial(_run, plugin, kind, server.rule() == "block")
            Trial(run, like).compare(3, kind in _SAMPLED)


def _run(plugin: Plugin, kind: str, is_block: bool, step: Step) -> list[tuple[Outcome, Outcome]]:
    tokens = torch.nn.functional.pad(step.drafts(), (1, 0), value=OUTPUT[-1])
    draft_logits = step.draft_logits.expand(len(tokens), -1, -1)
    made_up = MadeUp(kind, step.logits, tokens, draft_logits, plugin.release.trees)
    made_up.admit(step.seeded_settings(), PROMPT, OUTPUT)

    def outcome(is_active: bool) -> Outcome:
        with mock.patch.object(plugin, "is_active", is_active):
            texts = made_up.run(is_block)
        # Ours ends at a stop token, and SGLang's scheduler drops what follows one.
        for text, own in zip(texts, step.settings, strict=True):
            if "stop_token_ids" in own:
                is_stop = torch.isin(text, text.new_tensor(own["stop_token_ids"]))
                text[is_stop.cumsum(0) > is_stop] = -1
        return Outcome(texts)

    return [(outcome(True), outcome(False))]
