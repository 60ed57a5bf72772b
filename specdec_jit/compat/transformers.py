"""Speculative decoding for transformers: our own `generate`, and a loop for `model.generate`."""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
import transformers as hf

from .._launch.checks import refuse
from .._types.sampling import Ints
from ._generate import borrowed, route
from ._generate.call import Call, Step
from ._generate.options import Options

__all__ = ["CUSTOM_GENERATE", "Step", "generate", "speculate"]

CUSTOM_GENERATE = str(Path(__file__).with_name("_generate"))
"""A folder for `custom_generate=`, which makes `model.generate` or a pipeline call `generate`."""


def generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Use in place of `model.generate(*args, **kwargs)`.

    The drafts come from `assistant_model`, or from the text itself with `prompt_lookup_num_tokens`.
    It also takes the further arguments of `speculate`.

    Raises:
        ValueError: for an option that is wrong or cannot be honoured, naming it.
        RuntimeError: if the model's logits hold a NaN or allow no token.
    """
    # PEFT's `generate` takes no positional arguments past the first.
    given = inspect.signature(hf.GenerationMixin.generate).bind(model, *args, **kwargs).arguments
    given = {
        name: value for name, value in given.items() if name not in ("self", "kwargs")
    } | kwargs
    ours = {own.name: given.pop(own.name) for own in fields(Options) if own.name in given}
    assistant, tokenizer = given.pop("assistant_model", None), given.pop("tokenizer", None)
    with _ending(ours.get("streamer")):
        ours["tokenizers"] = _differing(tokenizer, given.pop("assistant_tokenizer", None))
    options = Options(**{"draft_model": assistant} | ours)

    def decode(
        model: Any,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        prepared = logits_processor, stopping_criteria, generation_config, model_kwargs
        return route.decode(Call(options, model, input_ids, *prepared))

    def setting(name: str) -> Any:
        configs = given.get("generation_config"), model.generation_config
        found = (value for own in configs if (value := getattr(own, name, None)) is not None)
        return given.get(name, next(found, None))

    with _ending(options.streamer):
        if way := route.other_way(model, setting):
            route.leave_to_transformers(options, way)
            if way == "assistant_ensemble_weight":  # the assistant is a part of that distribution
                given["assistant_model"] = options.draft_model
            if tokenizer is not None:
                given["tokenizer"] = tokenizer
            return model.generate(**given, streamer=options.streamer)
        # transformers keeps the tokenizer from a custom loop, and then misses it itself.
        if tokenizer is not None and (strings := setting("stop_strings")) is not None:
            criteria = hf.StoppingCriteriaList(given.get("stopping_criteria") or ())
            criteria.append(hf.StopStringCriteria(tokenizer, strings))
            given |= {"stopping_criteria": criteria, "stop_strings": None}
        return model.generate(**given | {"custom_generate": decode}, streamer=options.streamer)


def speculate(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    draft_model: Any = None,
    drafts: int | Sequence[int] | None = None,
    drafting: str | None = "without_replacement",
    rule: str = "block",
    seed: Ints | None = None,
    on_step: Callable[[Step], object] | None = None,
    keep: int | None = None,
    prompt_lookup_num_tokens: int | None = None,
    **model_kwargs: Any,
) -> Any:
    """Use as `model.generate(**inputs, custom_generate=speculate, draft_model=...)`.

    `generate` supplies the first five arguments. Give it the others, beside its own.

    Args:
        draft_model: a causal language model that numbers tokens as `model` does.
        drafts: the length of a chain, or for a tree the children of a node at each level. By
            default the length adapts, up to `num_assistant_tokens`.
        drafting: as in `draw_children`. None drafts the top tokens, as does `rule="typical"`.
        rule: as in `verify_chain`.
        seed: an int, or a tensor with one for each text. By default torch's generator gives one.
        on_step: called after each pass of `model`.
        keep: as in `propose`, by default 64, or 0 to draw from whole rows at the temperature alone.
        prompt_lookup_num_tokens: draft up to this many tokens from the text itself instead.

    Returns:
        What `generate` does: the padded sequences, alone or with `return_dict_in_generate`.

    Raises:
        ValueError: for an option that is wrong or cannot be honoured, naming it.
        RuntimeError: if the model's logits hold a NaN or allow no token.
    """
    withheld = _arguments_of_generate()
    options = Options(
        withheld.get("assistant_model") if draft_model is None else draft_model,
        *(drafts, drafting, rule, seed, on_step, keep, prompt_lookup_num_tokens),
        withheld.get("streamer"),
    )
    prepared = logits_processor, stopping_criteria, generation_config
    call = Call(options, model, input_ids, *prepared, model_kwargs)

    def setting(name: str) -> Any:
        return withheld.get(name, getattr(generation_config, name, None))

    with _ending(options.streamer):
        if not options.has_drafter(generation_config) and not borrowed.is_asked(call):
            raise ValueError("draft_model or prompt_lookup_num_tokens is required")
        if (way := route.other_way(model, setting)) is None:
            return route.decode(call)
        # The other ways have to be chosen before `model.generate` gets here.
        refuse(**{way: way not in ("num_beams", "synced_gpus", "is_encoder_decoder")})
        route.leave_to_transformers(options, way)
        usual = model._extract_generation_mode_kwargs(
            None, {}, withheld.get("synced_gpus"), None, options.streamer
        )
        loop = model._beam_search if way == "num_beams" else model._sample
        return loop(input_ids, *prepared, **usual, **model_kwargs)


def _arguments_of_generate() -> dict[str, Any]:
    """transformers hands a callable none of these, and yet starts a streamer that must be ended."""
    code, frame = inspect.unwrap(hf.GenerationMixin.generate).__code__, sys._getframe()
    while frame.f_back and frame.f_code is not code:
        frame = frame.f_back
    names = "streamer", "assistant_model", "synced_gpus"
    return {name: frame.f_locals.get(name) for name in names} if frame.f_code is code else {}


@contextmanager
def _ending(streamer: Any) -> Iterator[None]:
    """An error would otherwise leave the streamer's reader waiting for ever."""
    try:
        yield
    except BaseException:
        if streamer is not None:
            streamer.end()
        raise


def _differing(tokenizer: Any, drafters: Any) -> tuple[Any, Any] | None:
    if drafters is None:
        return None
    if tokenizer is None:
        raise ValueError("assistant_tokenizer needs the model's own tokenizer beside it")
    return None if tokenizer.get_vocab() == drafters.get_vocab() else (tokenizer, drafters)
