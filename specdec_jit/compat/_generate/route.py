"""Chooses the fastest loop that gives what plain `generate` gives."""

from collections.abc import Callable
from typing import Any

import torch
from transformers.generation.utils import ALL_CACHE_NAMES

from . import borrowed, cache, config
from .architecture import Architecture
from .call import LOG, Call, cache_in, log_no_drafts
from .grammar import Grammar
from .lockstep import Lockstep
from .loop import Loop
from .options import Options

# What `generate` prepares for a loop of its own, and `Loop` makes for itself.
_PREPARED = {"use_cache", "logits_to_keep", "cache_position", "attention_mask", "position_ids"}
_OTHER_WAYS = (
    "dola_layers", "force_words_ids", "constraints", "token_healing", "assistant_ensemble_weight",
    "custom_generate",
)  # fmt: skip


def decode(call: Call) -> Any:
    target = Architecture("the model", call.model)
    if reason := _needs_lockstep(call, target):
        LOG.info("specdec_jit drafts chains, and the texts advance together: %s", reason)
        return Lockstep(call, target).run()
    return Loop(call, target).run()


def other_way(model: Any, setting: Callable[[str], Any]) -> str | None:
    """Name what only a loop of transformers can serve, if the settings ask for such a thing."""
    synced = model._extract_generation_mode_kwargs(None, {}, setting("synced_gpus"), None, None)
    is_contrastive = not setting("do_sample") and setting("top_k") != 1
    asked = {name: setting(name) not in (None, False) for name in _OTHER_WAYS} | {
        "penalty_alpha": setting("penalty_alpha") and is_contrastive,
        "num_beam_groups": (setting("num_beam_groups") or 1) > 1,
        'cache_implementation="paged"': setting("cache_implementation") == "paged",
        "num_beams": (setting("num_beams") or 1) > 1,
        "synced_gpus": synced["synced_gpus"],
        "is_encoder_decoder": model.config.is_encoder_decoder,
    }
    return next((name for name, is_asked in asked.items() if is_asked), None)


def leave_to_transformers(options: Options, way: str) -> None:
    for name in ("seed", "on_step"):
        if getattr(options, name) is not None:
            raise ValueError(f"{name} cannot be used with {way}, which transformers' loop serves")
    log_no_drafts(f"transformers' own loop serves {way}")


def _needs_lockstep(call: Call, target: Architecture) -> str | None:
    draft = call.options.draft_model
    if unknown := config.unknown(call.processors, call.criteria):
        return f"{unknown} may keep state"
    if outputs := call.outputs():
        return f"output_{outputs[0]} is set"
    if problem := target.tree_problem:
        return f"the model {problem}"
    if borrowed.is_asked(call):
        return "one of transformers' drafters is used"
    is_used = draft is not None and not call.options.lookup(call.config)
    if is_used and (problem := Architecture("draft_model", draft).tree_problem):
        return f"the draft model {problem}"
    if not cache.can_be_copied(cache_in(call.inputs)):
        return "the cache is quantised, or filled and not dynamic"
    if name := _unusual_input(call):
        return f"of the given {name}"
    criteria, stops, length = config.split_criteria(call.criteria, call.config.max_length)
    if criteria and not stops and len(call.ids) > 1:
        return "a text that has met a criterion goes on, as there is no EOS token"
    # `Loop` hands over to `Lockstep` at this limit, which a grammar's own state would not follow.
    limit = target.rope_limit(call)
    has_grammar = any(map(Grammar.replaces, call.processors))
    if limit is not None and limit < (length - 1 if has_grammar else call.ids.shape[1]):
        return "the rotary frequencies change with the length"
    return None


def _unusual_input(call: Call) -> str | None:
    """`Loop` takes whole texts as token ids, padded on the left, at their usual positions."""
    ids, mask = call.ids, call.mask()
    given = {name: value for name, value in call.inputs.items() if value is not None}
    media = given.pop("mm_encoder_outputs", {})  # a multimodal model gets it for plain text too
    given |= {name: value for name, value in media.items() if value is not None}
    if others := given.keys() - {*_PREPARED, *ALL_CACHE_NAMES}:
        return min(others)
    if call.cached() >= ids.shape[1]:
        return "input_ids"
    if given.get("attention_mask", mask).shape != ids.shape or not mask[:, -1].all():
        return "attention_mask"
    positions: torch.Tensor = given.get("position_ids", usual := mask.cumsum(1) - 1)
    if positions.shape[-1] != ids.shape[1] or ((positions != usual) & (mask != 0)).any():
        return "position_ids"
    return None
