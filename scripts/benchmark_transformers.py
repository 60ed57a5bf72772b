#!/usr/bin/env python3
"""Time `generate` beside transformers' own assisted generation and prompt lookup, in one run.

docs/performance.md has the method.
"""

import argparse
import re
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=1, help="with a new seed each")
    parser.add_argument("--only", default="", metavar="REGEX", help="of the ways to generate")
    parser.add_argument("--processor", action="store_true", help="add one that we do not know")
    args = parser.parse_args()
    target, draft, tokenizer = load_models(args)
    ways: dict[str, Callable[..., torch.Tensor]] = {"plain": target.generate}
    drafters = {"assistant": {"assistant_model": draft}, "lookup": {"prompt_lookup_num_tokens": 10}}
    for name, drafter in drafters.items():
        ways[f"their {name}"] = partial(target.generate, **drafter)
        ways[f"our {name}"] = partial(generate, target, **drafter)
    own = {"logits_processor": [lambda ids, scores: scores]} if args.processor else {}
    ways = {name: partial(way, **own) for name, way in ways.items() if re.search(args.only, name)}

    def timed(way: str, prompt: str, mode: str, count: int, seed: int) -> tuple[int, float]:
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        torch.manual_seed(seed)
        start = time.perf_counter()
        text = ways[way](**inputs.to(target.device), **MODES[mode], max_new_tokens=count).cpu()
        return text.shape[1] - inputs.input_ids.shape[1], time.perf_counter() - start

    for way, mode in product(ways, MODES):
        timed(way, _NOTE, mode, 4, 0)  # warms up
    print(f"{'tokens per second':18}", *(f"{way:>16}" for way in ways))
    for (kind, prompts), mode in product(PROMPTS.items(), MODES):
        runs = defaultdict(list)
        for turn, (seed, prompt) in enumerate(product(range(args.rounds), prompts)):
            for way in list(ways)[:: (-1) ** turn]:  # as clocks drift
                runs[way].append(timed(way, prompt, mode, args.tokens, seed))
        rates = (sum(n for n, _ in runs[way]) / sum(s for _, s in runs[way]) for way in ways)
        print(f"{kind + ', ' + mode:18}", *(f"{rate:16.1f}" for rate in rates), flush=True)


if __name__ == "__main__":
    main()
