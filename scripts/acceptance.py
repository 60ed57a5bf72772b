#!/usr/bin/env python3
"""Measure tokens per target pass for each way of drafting and each rule, on the same contexts."""

import argparse
import statistics
from collections import defaultdict
from functools import partial

import torch

from demo import add_model_options, expected_tokens, load_models
from specdec_jit.compat._generate.decoder import Decoder, Drafter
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
SHAPES = {"chain of 4": (1,) * 4, "chain of 8": (1,) * 8, "binary tree of depth 4": (2,) * 4}
WAYS = [None, "with_replacement", "without_replacement", "mixed"]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_options(parser)
    parser.add_argument("--contexts", type=int, default=8, help="per prompt")
    args = parser.parse_args()
    target, draft, tokenizer = load_models(args)

    tokens: dict[tuple[str, str | None, str], list[float]] = defaultdict(list)
    for seed, prompt in enumerate(PROMPTS):
        ids = torch.tensor([tokenizer.encode(prompt)], device=target.device)
        room = ids.shape[1] + 5 * args.contexts + 9
        decoder = Decoder(target, draft, Text(ids, torch.ones_like(ids), room, 0))
        drafter = partial(Drafter, temperature=args.temperature, seed=1000 + seed)
        for _ in range(args.contexts):
            for shape, widths in SHAPES.items():
                for drafting in WAYS if 2 in widths else WAYS[:2]:
                    proposal = decoder.propose(drafter(widths, drafting))
                    verify = partial(proposal.verify, temperature=args.temperature)
                    for rule in ("token", "block" if drafting else "typical"):
                        tokens[shape, drafting, rule].append(expected_tokens(verify, rule))
            onward = decoder.propose(drafter(SHAPES["chain of 4"], "without_replacement"))
            decoder.accept(onward.verify(temperature=args.temperature, rule="block"))

    print("| Drafts | Drafting | Rule | Tokens per pass |\n|---|---|---|---|")
    for (shape, drafting, rule), counts in tokens.items():
        means = [
            statistics.mean(counts[i : i + args.contexts])
            for i in range(0, len(counts), args.contexts)
        ]
        error = statistics.stdev(means) / len(means) ** 0.5
        figure = f"{statistics.mean(counts):.2f} ± {error:.2f}"
        print(f"| {shape} | {drafting or 'top tokens'} | {rule} | {figure} |")


if __name__ == "__main__":
    main()
