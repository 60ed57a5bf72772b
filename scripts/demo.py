#!/usr/bin/env python3
"""Generate text speculatively with two Hugging Face models that share a tokenizer."""

import argparse
import itertools
import math
import operator
import statistics
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from decoding import Decoder, Options, expected_tokens, verify


@dataclass
class Generated:
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    passes: int = 0
    by_rule: dict[str, list[float]] = field(default_factory=dict)
    """For each pass, the tokens that a rule can expect from that pass's drafts."""


def generate(
    target: Any,
    draft: Any,
    prompt: list[int],
    count: int,
    options: Options,
    stop: int | None = None,
) -> Generated:
    decoder, made = Decoder(target, draft, prompt), Generated()
    stops = torch.tensor([-1 if stop is None else stop], device=target.device)
    while True:
        proposal = decoder.propose(options)
        left = count - len(made.tokens)
        result = verify(proposal, options, stop_tokens=stops, max_tokens=left, logprobs=True)
        decoder.accept(result)
        made.tokens, made.passes = decoder.text[len(prompt) :], made.passes + 1
        assert result.logprobs is not None
        made.logprobs += result.logprobs[result.tokens >= 0].tolist()
        if options.drafting and options.temperature:
            for rule in ("token", "block"):
                made.by_rule.setdefault(rule, []).append(expected_tokens(proposal, options, rule))
        if result.finish:
            return made


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", default="openai-community/gpt2")
    parser.add_argument("--draft", default="distilbert/distilgpt2")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 is greedy")


def load_models(args: argparse.Namespace) -> tuple[Any, Any, Any]:
    """Return the target, the drafter and their tokenizer."""
    tokenizer = AutoTokenizer.from_pretrained(args.target)
    if AutoTokenizer.from_pretrained(args.draft).get_vocab() != tokenizer.get_vocab():
        raise ValueError(f"{args.draft} and {args.target} do not share a tokenizer")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    target, draft = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device).eval()
        for name in (args.target, args.draft)
    )
    return target, draft, tokenizer


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_options(parser)
    parser.add_argument("--prompt", default="The history of computing began")
    parser.add_argument("--tokens", type=int, default=96)
    shape = parser.add_mutually_exclusive_group()
    shape.add_argument("--drafts", type=int, default=6, help="the length of a chain")
    shape.add_argument("--tree", type=int, nargs="+", help="children per node and level: 2 2 2")
    ways = ["top", "with_replacement", "without_replacement", "mixed"]
    parser.add_argument("--drafting", choices=ways, default="without_replacement")
    parser.add_argument("--rule", choices=["token", "block", "typical"], default="block")
    parser.add_argument("--top-k", type=int, default=0)
    parser.add_argument("--top-p", type=float, default=1.0)
    parser.add_argument("--min-p", type=float, default=0.0)
    parser.add_argument("--seed", type=int, default=0)
    return parser


def _run(args: argparse.Namespace) -> None:
    widths = tuple(args.tree or [1] * args.drafts)
    if min(args.tokens, *widths, args.drafts + 1) < 1:
        raise ValueError("--tokens and --tree must be at least 1, and --drafts at least 0")
    if sum(itertools.accumulate(widths, operator.mul)) >= 1024:
        raise ValueError("that makes more than 1023 drafts")
    target, draft, tokenizer = load_models(args)
    if not (prompt := tokenizer.encode(args.prompt)):
        raise ValueError("--prompt is empty")
    needed = len(prompt) + args.tokens + len(widths)
    for model in (target, draft):
        if needed > getattr(model.config, "max_position_embeddings", needed):
            raise ValueError(f"{needed} positions are more than {model.name_or_path} has")

    drafting = None if args.drafting == "top" or args.rule == "typical" else args.drafting
    filters = {"top_k": args.top_k, "top_p": args.top_p, "min_p": args.min_p}
    options = Options(widths, drafting, args.rule, args.temperature, filters, args.seed)
    made = generate(target, draft, prompt, args.tokens, options, tokenizer.eos_token_id)
    print(tokenizer.decode(prompt + made.tokens), end="\n\n")
    perplexity = math.exp(-statistics.mean(made.logprobs))
    print(f"{len(made.tokens)} tokens on {target.device}, with a perplexity of {perplexity:.1f}")
    print(f"{len(made.tokens) / made.passes:.2f} tokens per target pass")
    for rule, counts in made.by_rule.items():
        print(f'  on these drafts, rule="{rule}" can expect {statistics.mean(counts):.2f}')


if __name__ == "__main__":
    parser = _parser()
    try:
        _run(parser.parse_args())
    except (ValueError, OSError) as error:
        parser.error(str(error))
