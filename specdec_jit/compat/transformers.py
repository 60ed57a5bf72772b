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
from ._generate.loop import Loop, Step
from ._generate.options import Options

__all__ = ["CUSTOM_GENERATE", "Step", "generate", "speculate"]

CUSTOM_GENERATE = str(Path(__file__).with_name("_generate"))
"""A folder for `custom_generate=`, which makes `model.generate` or a pipeline call `generate`."""


def generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Use in place of `model.generate(*args, **kwargs)`.

    The drafts come from `assistant_model`, or from the text itself with `prompt_lookup_num_tokens`.
    It also takes the further arguments of `speculate`.

    Raises:
        ValueError: for a model or an option that is not supported, naming it.
        RuntimeError: if the model's logits hold a NaN or allow no token.
    """
    # PEFT's `generate` takes no positional arguments past the first.
    given = inspect.signature(hf.GenerationMixin.generate).bind(model, *args, **kwargs).arguments
    given = {
        name: value for name, value in given.items() if name not in ("self", "kwargs")
    } | kwargs
    ours = {own.name: given.pop(own.name) for own in fields(Options) if own.name in given}
    assistant, tokenizer = given.pop("assistant_model", None), given.pop("tokenizer", None)
    options = Options(**{"draft_model": assistant} | ours)

    def decode(model: Any, input_ids: torch.Tensor, **model_kwargs: Any) -> Any:
        return Loop(options, model, input_ids, **model_kwargs).run()

    def setting(name: str) -> Any:
        configs = given.get("generation_config"), model.generation_config
        found = (value for own in configs if (value := getattr(own, name, None)) is not None)
        return given.get(name, next(found, None))

    with _ending(options.streamer):
        _check_drafters_tokenizer(tokenizer, given.pop("assistant_tokenizer", None))
        refuse(
            custom_generate=given.pop("custom_generate", None) is not None,
            synced_gpus=given.get("synced_gpus"),
            token_healing=setting("token_healing"),
        )
        # transformers keeps the tokenizer from a custom loop, and then misses it itself.
        if tokenizer is not None and (strings := setting("stop_strings")) is not None:
            criteria = hf.StoppingCriteriaList(given.get("stopping_criteria") or ())
            criteria.append(hf.StopStringCriteria(tokenizer, strings))
            given |= {"stopping_criteria": criteria, "stop_strings": None}
        return model.generate(**given, streamer=options.streamer, custom_generate=decode)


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
        ValueError: for a model or an option that is not supported, naming it.
        RuntimeError: if the model's logits hold a NaN or allow no token.
    """
    withheld = _arguments_of_generate()
    options = Options(
        withheld.get("assistant_model") if draft_model is None else draft_model,
        *(drafts, drafting, rule, seed, on_step, keep, prompt_lookup_num_tokens),
        withheld.get("streamer"),
    )
    with _ending(options.streamer):
        refuse(synced_gpus=withheld.get("synced_gpus"))
        if options.draft_model is None and options.lookup(generation_config) is None:
            raise ValueError("draft_model or prompt_lookup_num_tokens is required")
        prepared = logits_processor, stopping_criteria, generation_config
        return Loop(options, model, input_ids, *prepared, **model_kwargs).run()


def _arguments_of_generate() -> dict[str, Any]:
    """transformers hands a callable none of these, and yet starts a streamer that must be ended."""
    code, frame = inspect.unwrap(hf.GenerationMixin.generate).__code__, sys._getframe()
    while frame.f_back and frame.f_code is not code:
        frame = frame.f_back
    names = "streamer", "assistant_model", "synced_gpus"
    return {name: frame.f_locals.get(name) for name in names} if frame.f_code is code else {}


@contextmanager
def _ending(streamer: Any) -> Iterator[None]:
    """Also after an error, which would otherwise leave the streamer's reader waiting for ever."""
    try:
        yield
    finally:
        if streamer is not None:
            streamer.end()


def _check_drafters_tokenizer(tokenizer: Any, drafters: Any) -> None:
    if drafters is not None and (
        tokenizer is None or tokenizer.get_vocab() != drafters.get_vocab()
    ):
        raise ValueError(
            "assistant_tokenizer must have the vocabulary of tokenizer: specdec_jit does not"
            " support a draft model with another tokenizer"
        )
