"""Speculative decoding for `model.generate`, through its `custom_generate` argument."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from transformers.generation import GenerateDecoderOnlyOutput

from .._checks import expect_int, refuse
from .._gate import number
from .._result import Status, VerifyResult
from .._seeds import Ints
from .._sparse import LONGEST_LIST
from ._generate import config
from ._generate.decoder import Decoder, Drafter
from ._generate.edits import Edits
from ._generate.text import Text

__all__ = ["Step", "speculate"]

# What `generate` prepares for a loop of its own, and this one makes for itself.
_PREPARED = {"use_cache", "logits_to_keep", "cache_position"}
_OUTPUTS = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")


@dataclass(frozen=True)
class Step:
    """What one pass of the target added to each text."""

    tokens: torch.Tensor
    """int32 [B, columns]: the new tokens, then -1."""
    logprobs: torch.Tensor
    """float32, like `tokens`: as in `VerifyResult`."""
    _verify: Callable[..., VerifyResult]


def speculate(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    draft_model: Any = None,
    drafts: int | Sequence[int] = 4,
    drafting: str | None = "without_replacement",
    rule: str = "block",
    seed: Ints | None = None,
    on_step: Callable[[Step], object] | None = None,
    keep: int | None = None,
    **model_kwargs: Any,
) -> Any:
    """Use as `model.generate(**inputs, custom_generate=speculate, draft_model=...)`.

    `generate` supplies the first five arguments. Give it the others, beside its own.

    Args:
        draft_model: a causal language model that numbers tokens as `model` does.
        drafts: the length of a chain, or for a tree the children of a node at each level.
        drafting: as in `draw_children`. None drafts the top tokens, as does `rule="typical"`.
        rule: as in `verify_chain`.
        seed: an int, or a tensor with one for each text. By default torch's generator gives one.
        on_step: called after each pass of `model`.
        keep: as in `propose`, or 0 to draw from whole rows at the temperature alone. By default 64,
            but 0 if `seed` is given, so that a seed gives the same text in every release.

    Returns:
        What `generate` does: the padded sequences, alone or with `return_dict_in_generate`.

    Raises:
        ValueError: for a model or an option that is not supported, naming it.
        RuntimeError: if the model's logits hold a NaN or allow no token.
    """
    if draft_model is None:
        raise ValueError("draft_model is required; generate does not pass assistant_model on")
    mask = _attention_mask(input_ids, generation_config, model_kwargs)
    samples = bool(generation_config.do_sample)
    processors, settings = config.split_processors(logits_processor, samples)
    criteria, stops, length = config.split_criteria(stopping_criteria, generation_config.max_length)
    drafter = Drafter(
        _widths(drafts),
        None if rule == "typical" else drafting,
        float(generation_config.temperature or 1.0) * samples,
        int(torch.randint(2**63 - 1, ())) if seed is None else seed,
        _keep(keep, seed),
    )

    prompt, pad = input_ids.to(model.device), generation_config.pad_token_id
    pad = next(token for token in (pad, *stops, 0) if token is not None)
    text = Text(prompt, mask.to(model.device), max(length, prompt.shape[1]), pad)
    decoder, budgets = Decoder(model, draft_model, text), (length - text.ends).clamp(min=0)
    settings |= {"stop_tokens": prompt.new_tensor(stops)}
    edits = Edits(processors, stops, prompt)
    while budgets.any():
        old_ends = text.ends
        proposal = decoder.propose(drafter, **settings, **edits.settings(old_ends))
        if processors:
            logits = config.process(processors, proposal, text, budgets)
            proposal = replace(proposal, target_logits=logits)
        edits.start_history(proposal.target_logits.shape[-1])
        own = edits.settings(old_ends)
        own["max_tokens"] = budgets
        verify = partial(proposal.verify, rule=rule, **settings, **own)
        result = verify(logprobs=on_step is not None)
        if (result.status & Status.BAD_TARGET.value).any():
            raise RuntimeError("the model's logits hold a NaN or +inf, or allow no token")
        decoder.accept(result)
        assert result.finish is not None
        done = result.finish != 0
        if criteria:
            done |= config.stop(criteria, text, old_ends)
        budgets = (length - text.ends).masked_fill(done, 0)
        if on_step is not None:
            assert result.logprobs is not None
            kept = text.columns(old_ends, result.tokens.shape[1]) < text.ends[:, None]
            on_step(Step(result.tokens.where(kept, -1), result.logprobs.where(kept, 0), verify))
        edits.count(result.tokens)

    sequences = text.whole().to(input_ids.device)
    if generation_config.return_dict_in_generate:
        return GenerateDecoderOnlyOutput(sequences=sequences)
    return sequences


def _widths(drafts: int | Sequence[int]) -> tuple[int, ...]:
    if not isinstance(drafts := number(drafts), int):
        return tuple(map(number, drafts))
    if not 0 <= drafts < 1024:
        raise ValueError(f"drafts must be from 0 to 1023, got {drafts}")
    return (1,) * drafts


def _keep(keep: int | None, seed: Ints | None) -> int:
    if keep is None:
        return 64 if seed is None else 0
    if not 0 <= (keep := expect_int("keep", keep)) <= LONGEST_LIST:
        raise ValueError(f"keep must be from 0 to {LONGEST_LIST}, got {keep}")
    return keep


def _attention_mask(ids: torch.Tensor, settings: Any, model_kwargs: dict[str, Any]) -> torch.Tensor:
    """Return the prompt's mask, and refuse all else that would reach the model or the result."""
    given = {k: v for k, v in model_kwargs.items() if v is not None and k not in _PREPARED}
    mask = given.pop("attention_mask", torch.ones_like(ids))
    usual = mask.cumsum(1) - 1
    refuse(
        num_beams=(settings.num_beams or 1) > 1,
        position_ids=bool(((given.pop("position_ids", usual) != usual) & (mask != 0)).any()),
        **{
            name: name in given and given.pop(name).get_seq_length() > 0
            for name in ("cache", "past_key_values")
        },
        **{name: settings.return_dict_in_generate and getattr(settings, name) for name in _OUTPUTS},
    )
    refuse(**dict.fromkeys(given, True))
    if ids.shape[1] == 0 or not mask[:, -1].all():
        raise ValueError("input_ids must hold a token for each text, and be padded on the left")
    return mask
