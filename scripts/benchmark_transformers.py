#!/usr/bin/env python3
"""Time `generate` beside transformers' own assisted generation and prompt lookup, in one run.

docs/performance.md has the method.
"""

import argparse
import copy
import json
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

from bench.turns import Turns
from demo import load_models
from specdec_jit.compat.transformers import generate

_NOTE = (
    "The town library will close for repairs on the first of March and open again in late April. "
    "During the repairs, books can be returned at the post office, and no fines will be charged. "
    "The reading group will meet in the school hall on Tuesday evenings."
)
_FUNCTION = """def mean_price(items):
    total = 0
    for item in items:
        total += item.price * item.quantity
    return total / sum(item.quantity for item in items)"""
PROMPTS = {
    "prose": [
        "Explain why the seasons change, for a curious child.",
        "Write a short story about a lighthouse keeper.",
        f"Rewrite this note as a friendly letter to the neighbours:\n\n{_NOTE}",
    ],
    "code": [
        "Write a Python function that merges two sorted lists.",
        "Write a C function that reverses a linked list.",
        f"Add a docstring and a check for an empty list to this function:\n\n{_FUNCTION}",
    ],
}
MODES: dict[str, dict[str, Any]] = {
    "greedy": {"do_sample": False},
    "sampled": {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8},
}


Way = Callable[..., torch.Tensor]


def ways_of(target: Any, draft: Any, only: str, turns: Turns) -> dict[str, Way]:
    """Each has models of its own, and lets the others go on before each pass of its target."""
    ways: dict[str, Way] = {}
    names = "plain", "their assistant", "our assistant", "their lookup", "our lookup"
    for name in filter(re.compile(only).search, names):
        model = copy.deepcopy(target)
        model.register_forward_pre_hook(lambda *_: turns.give_way())
        way = partial(generate, model) if name.startswith("our") else partial(model.generate)
        if name.endswith("assistant"):
            way = partial(way, assistant_model=copy.deepcopy(draft))
        ways[name] = partial(way, prompt_lookup_num_tokens=10) if name.endswith("lookup") else way
    return ways


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=1, help="how often each prompt is answered")
    parser.add_argument("--only", default="", metavar="REGEX", help="of the ways to generate")
    parser.add_argument("--processor", action="store_true", help="add one that we do not know")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    args = parser.parse_args()
    target, draft, tokenizer = load_models(args)
    ways = ways_of(target, draft, args.only, turns := Turns())
    own = {"logits_processor": [lambda ids, scores: scores]} if args.processor else {}

    def rate(prompts: list[str], mode: str, count: int, way: Way) -> float:
        tokens = 0
        with turns.taken() as seconds:
            for prompt in prompts:
                chat = [{"role": "user", "content": prompt}]
                inputs = tokenizer.apply_chat_template(
                    chat, add_generation_prompt=True, return_tensors="pt"
                ).to(target.device)
                text = way(**inputs, **MODES[mode], **own, max_new_tokens=count)
                tokens += text.shape[1] - inputs.input_ids.shape[1]
        return tokens / sum(seconds)

    torch.manual_seed(0)
    rows: dict[str, dict[str, float]] = {}
    with ThreadPoolExecutor(len(ways)) as threads:
        for mode in MODES:  # warms up
            list(threads.map(partial(rate, [_NOTE], mode, 4), ways.values()))
        print(f"{'tokens per second':18}", *(f"{way:>16}" for way in ways))
        for (kind, prompts), mode in product(PROMPTS.items(), MODES):
            rate_of = partial(rate, prompts * args.rounds, mode, args.tokens)
            rates = dict(zip(ways, threads.map(rate_of, ways.values()), strict=True))
            rows[name := f"{kind}, {mode}"] = rates
            print(f"{name:18}", *(f"{value:16.1f}" for value in rates.values()), flush=True)
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
