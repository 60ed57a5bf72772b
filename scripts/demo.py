#!/usr/bin/env python3
"""Generate text speculatively with two Hugging Face models that share a tokenizer."""

import argparse
import math
import statistics
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from specdec_jit import VerifyResult
from specdec_jit.compat.transformers import Step, speculate


def expected_tokens(verify: Callable[..., VerifyResult], rule: str, seeds: int = 8) -> float:
    """How many tokens a rule makes of one step's drafts, averaged over the verifier's own luck."""
    whole = {"stop_tokens": None, "max_tokens": None}
    results = (verify(rule=rule, seed=seed, **whole) for seed in range(seeds))
    return 1 + sum(int(result.num_accepted) for result in results) / seeds


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", default="openai-community/gpt2")
    parser.add_argument("--draft", default="distilbert/distilgpt2")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 is greedy")
    parser.add_argument("--top-k", type=int, default=0)
    parser.add_argument("--top-p", type=float, default=1.0)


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
    parser.add_argument(
        "--keep", type=int, default=64, help="tokens in a draft's q; 0 keeps whole rows"
    )
    parser.add_argument("--min-p", type=float, default=0.0)
    parser.add_argument("--seed", type=int, default=0)
    return parser


def _run(args: argparse.Namespace) -> None:
    if args.tokens < 1:
        raise ValueError("--tokens must be at least 1")
    if not 0 <= args.top_p <= 1:
        raise ValueError("--top-p must be from 0 to 1")
    target, draft, tokenizer = load_models(args)
    prompt = tokenizer(args.prompt, return_tensors="pt", return_token_type_ids=False)
    if (length := prompt.input_ids.shape[1]) == 0:
        raise ValueError("--prompt is empty")
    if length + args.tokens > getattr(target.config, "max_position_embeddings", math.inf):
        raise ValueError(f"{length + args.tokens} positions are more than {args.target} has")

    sampling = {name: getattr(args, name) for name in ("temperature", "top_k", "top_p", "min_p")}
    drafting = None if args.drafting == "top" or args.rule == "typical" else args.drafting
    logprobs: list[list[float]] = []
    by_rule: dict[str, list[float]] = defaultdict(list)

    def watch(step: Step) -> None:
        logprobs.append(step.logprobs[step.tokens >= 0].tolist())
        assert step._verify is not None
        for rule in ("token", "block") if drafting and args.temperature else ():
            by_rule[rule].append(expected_tokens(step._verify, rule))

    text = target.generate(
        **prompt.to(target.device),
        max_new_tokens=args.tokens,
        pad_token_id=tokenizer.eos_token_id,
        **({"do_sample": True, **sampling} if args.temperature else {"do_sample": False}),
        custom_generate=speculate,
        draft_model=draft,
        drafts=args.tree or args.drafts,
        drafting=drafting,
        rule=args.rule,
        seed=args.seed,
        on_step=watch,
        keep=args.keep,
    )
    print(tokenizer.decode(text[0]), end="\n\n")
    count = text.shape[1] - length
    perplexity = math.exp(-sum(map(sum, logprobs)) / count)
    print(f"{count} tokens on {target.device}, with a perplexity of {perplexity:.1f}")
    print(f"{count / len(logprobs):.2f} tokens per target pass")
    for rule, counts in by_rule.items():
        print(f'  on these drafts, rule="{rule}" can expect {statistics.mean(counts):.2f}')


if __name__ == "__main__":
    parser = _parser()
    try:
        _run(parser.parse_args())
    except (ValueError, OSError) as error:
        parser.error(str(error))
