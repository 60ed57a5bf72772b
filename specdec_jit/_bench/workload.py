"""The prompts and the sampling settings that the engines are given."""

import argparse
import json
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

Prompt = str | list[int] | list[dict[str, Any]]  # a text, token ids, or the messages of a chat
Settings = dict[str, Any]  # under vLLM's names

_FILTERED = {"temperature": 0.7, "top_k": 20, "top_p": 0.9}
NAMED_SETTINGS: dict[str, Settings] = {
    "greedy": {"temperature": 0.0},
    "chat": _FILTERED | {"top_p": 0.8},
    "top-k+p": _FILTERED,
    "top-p": {"temperature": 1.0, "top_p": 0.95},
    "penalised": _FILTERED | {"presence_penalty": 0.5, "repetition_penalty": 1.1},
    "logprobs": _FILTERED | {"logprobs": 5},
}


class Case(NamedTuple):
    """`mix` has the settings of the batch's first requests, and then repeats."""

    name: str
    mix: list[Settings]
    batch: int

    def __str__(self) -> str:
        return f"{self.name} B={self.batch}"

    def requests(self) -> list[Settings]:
        return [*islice(cycle(self.mix), self.batch)]

    def prompts(self, prompts: Sequence[Prompt], turn: int) -> list[Prompt]:
        """Each turn takes the next ones."""
        return [*islice(cycle(prompts), turn * self.batch, (turn + 1) * self.batch)]


def parse_sampling(text: str) -> tuple[str, list[Settings]]:
    if text in NAMED_SETTINGS:
        return text, [NAMED_SETTINGS[text]]
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    mix = value if isinstance(value, list) else [value]
    if not mix or not all(isinstance(settings, dict) for settings in mix):
        names = ", ".join(NAMED_SETTINGS)
        raise argparse.ArgumentTypeError(f"{text} is neither one of {names}, nor a JSON object")
    return text, mix


def read_prompts(name: str) -> list[Prompt]:
    """A .jsonl file has a JSON value on each line. In any other, each line is a text."""
    try:
        lines = Path(name).read_text(encoding="utf-8-sig").split("\n")
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {name}: {error}") from None
    prompts = [
        _prompt_in(line, f"{name}, line {number}") if name.endswith(".jsonl") else line
        for number, line in enumerate(lines, 1)
        if line.strip()
    ]
    if not prompts:
        raise argparse.ArgumentTypeError(f"{name} has no prompt")
    return prompts


def _prompt_in(line: str, place: str) -> Prompt:
    try:
        value = json.loads(line)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{place}: {error}") from None
    if isinstance(value, dict):
        value = value.get("messages") or value.get("prompt")
    is_list = isinstance(value, list) and set(map(type, value)) in ({int}, {dict})
    if not (is_list or (isinstance(value, str) and value)):
        raise argparse.ArgumentTypeError(
            f"{place} is no text, list of token ids or list of messages, nor an object with one of "
            'those as "prompt" or "messages"'
        )
    return value


def token_ids(prompt: Prompt, tokenizer: Any) -> list[int]:
    if isinstance(prompt, list) and isinstance(prompt[0], int):
        return prompt
    if tokenizer is None:
        raise ValueError("this engine has no tokenizer, so the prompts have to be token ids")
    if isinstance(prompt, str):
        return tokenizer.encode(prompt)
    text = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(text, add_special_tokens=False)
