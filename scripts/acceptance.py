#!/usr/bin/env python3
"""Measure tokens per target pass for each way of drafting and each rule, on the same contexts."""

import argparse
import statistics
from collections import defaultdict
from functools import partial
from typing import Any

import torch

from demo import add_model_options, expected_tokens, load_models
from specdec_jit.compat._generate.architecture import Architecture
from specdec_jit.compat._generate.decoder import Decoder
from specdec_jit.compat._generate.drafters import Drawing, ModelDrafter
from specdec_jit.compat._generate.model import Model
from specdec_jit.compat._generate.text import Text

PROMPTS = [
    "The history of computing began",
    "She opened the door and",
    "Prices rose sharply last year, and",
    "To make the sauce, first",
    "Scientists at the university found",
    "The home team scored twice in",
    "Q: Why is the sky blue?\nA:",
    "In the beginning of the novel,",
    "The new phone comes with",
    "Dear Sir or Madam,",
]
CHAIN, TREE = (1,) * 4, (2,) * 4
SHAPES = {"chain of 4": CHAIN, "chain of 8": CHAIN * 2, "binary tree of depth 4": TREE}
WAYS = [None, "with_replacement", "without_replacement", "mixed"]
ONWARD = CHAIN, WAYS[2], 0

# Each row has the widths, the drafting and the `keep` of a `Drawing`.
TABLES: dict[str, dict[str, tuple[tuple[int, ...], str | None, int]]] = {
    "q": {
        "argmax": (CHAIN, None, 0),
        "dense": (CHAIN, WAYS[1], 0),
        "keep=64": (CHAIN, WAYS[1], 64),
        "keep=256": (CHAIN, WAYS[1], 256),
    },
    "shapes": {
        f"{shape}, {drafting or 'top tokens'}": (widths, drafting, 0)
        for shape, widths in SHAPES.items()
        for drafting in (WAYS if widths == TREE else WAYS[:2])
    },
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_options(parser)
    parser.add_argument("--contexts", type=int, default=8, help="per prompt")
    parser.add_argument("--compare", choices=TABLES, default="shapes")
    args = parser.parse_args()
    target, draft, tokenizer = load_models(args)
    settings = {name: getattr(args, name) for name in ("temperature", "top_k", "top_p")}
    size = min(model.config.vocab_size for model in (target, draft))

    tokens: dict[tuple[str, str], list[float]] = defaultdict(list)
    for seed, prompt in enumerate(PROMPTS, 1000):
        ids = torch.tensor([tokenizer.encode(prompt)], device=target.device)
        room = ids.shape[1] + 5 * args.contexts + 9
        text = Text(ids, torch.ones_like(ids), room, 0)
        judge, drafter = (Model(m, Architecture("", m), text, room - 2) for m in (target, draft))
        for _ in range(args.contexts):
            own: dict[str, Any] = settings | {"seed": seed, "offset": text.ends}
            # The last way moves the text on.
            for name, (widths, drafting, keep) in [*TABLES[args.compare].items(), ("", ONWARD)]:
                drawing = Drawing(widths, drafting, args.temperature, keep)
                decoder = Decoder(text, judge, ModelDrafter(drafter, text, size, drawing))
                verify = partial(decoder.propose([room], own).verify, **own)
                for rule in ("token", "block" if drafting else "typical") if name else ():
                    tokens[name, rule].append(expected_tokens(verify, rule))
            decoder.accept(verify(rule="block"))

    print("| Drafts | Rule | Tokens per pass |\n|---|---|---|")
    for (name, rule), counts in tokens.items():
        means = [
            statistics.mean(counts[i : i + args.contexts])
            for i in range(0, len(counts), args.contexts)
        ]
        error = statistics.stdev(means) / len(means) ** 0.5
        print(f"| {name} | {rule} | {statistics.mean(counts):.2f} ± {error:.2f} |")


if __name__ == "__main__":
    main()
