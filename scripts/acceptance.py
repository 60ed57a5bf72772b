#!/usr/bin/env python3
"""Measure tokens per target pass for each way of drafting and each rule, on the same contexts."""

import argparse
import statistics
from collections import defaultdict
from dataclasses import replace

from decoding import Decoder, Options, expected_tokens, verify
from demo import add_model_options, load_models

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_options(parser)
    parser.add_argument("--contexts", type=int, default=8, help="per prompt")
    args = parser.parse_args()
    target, draft, tokenizer = load_models(args)

    tokens: dict[tuple[str, str | None, str], list[float]] = defaultdict(list)
    for seed, prompt in enumerate(PROMPTS):
        decoder = Decoder(target, draft, tokenizer.encode(prompt))
        base = Options(temperature=args.temperature, seed=1000 + seed)
        for _ in range(args.contexts):
            for shape, widths in SHAPES.items():
                ways = ["with_replacement", "without_replacement", "mixed"][
                    : 3 if 2 in widths else 1
                ]
                for drafting in (None, *ways):
                    options = replace(base, widths=widths, drafting=drafting)
                    proposal = decoder.propose(options)
                    for rule in ("token", "block" if drafting else "typical"):
                        tokens[shape, drafting, rule].append(
                            expected_tokens(proposal, options, rule)
                        )
            decoder.accept(verify(decoder.propose(base), base))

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
