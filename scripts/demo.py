#!/usr/bin/env python3
"""Generate text speculatively with two Hugging Face models that share a tokenizer."""

import argparse
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import specdec_jit


class Model:
    """A language model with a KV cache, which follows whatever text it is shown."""

    def __init__(self, model: Any) -> None:
        self.model, self.cache = model, DynamicCache()
        self.cached: list[int] = []
        renamed = "cache" in inspect.signature(model.forward).parameters
        self.cache_argument = {"cache" if renamed else "past_key_values": self.cache}

    @torch.inference_mode()
    def logits(self, text: list[int], rows: int = 1) -> torch.Tensor:
        """Return the logits after each of the last `rows` tokens of `text`."""
        keep = 0
        while keep < min(len(self.cached), len(text) - rows) and self.cached[keep] == text[keep]:
            keep += 1
        if keep < len(self.cached):
            self.cache.crop(keep - len(self.cached))
        self.cached = list(text)
        ids = torch.tensor([text[keep:]], device=self.model.device)
        return self.model(ids, use_cache=True, **self.cache_argument).logits[0, -rows:]


@dataclass(frozen=True)
class Options:
    tokens: int = 64
    drafts: int = 4
    temperature: float = 0.8
    seed: int = 0


def step(target: Model, draft: Model, text: list[int], size: int, options: Options) -> list[int]:
    """Return the tokens that one pass of the target adds. `size` is the shared vocabulary's."""
    drafts: list[int] = []
    rows = []
    for depth in range(options.drafts):
        rows.append(draft.logits(text + drafts)[:, :size])
        # Random numbers of the drafter's own, and new ones at every step.
        position = len(text) * options.drafts + depth
        token = specdec_jit.sample(
            rows[-1], temperature=options.temperature, seed=~options.seed, offset=position
        )
        drafts.append(int(token))
    logits = target.logits(text + drafts, len(drafts) + 1)[None, :, :size]
    result = specdec_jit.verify_chain(
        logits,
        torch.tensor([drafts], dtype=torch.int32, device=logits.device),
        torch.stack(rows, 1) if rows else None,
        temperature=options.temperature,
        seed=options.seed,
        offset=len(text),
    )
    if status := specdec_jit.Status(int(result.status)):
        raise RuntimeError(f"verification reported {status!r}")
    return result.tokens[0, : int(result.num_accepted) + 1].tolist()


def generate(
    target: Any, draft: Any, prompt: list[int], options: Options, stop: int | None = None
) -> tuple[list[int], int]:
    """Return the new tokens, and the number of target passes that they took."""
    size = min(model.get_output_embeddings().out_features for model in (target, draft))
    models = Model(target), Model(draft)
    new: list[int] = []
    passes = 0
    while len(new) < options.tokens and stop not in new:
        new += step(*models, prompt + new, size, options)
        passes += 1
    if stop in new:  # it may be anywhere in the accepted run
        new = new[: new.index(stop) + 1]
    return new[: options.tokens], passes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="openai-community/gpt2")
    parser.add_argument("--draft", default="distilbert/distilgpt2")
    parser.add_argument("--prompt", default="The history of computing began")
    parser.add_argument("--tokens", type=int, default=Options.tokens)
    parser.add_argument("--drafts", type=int, default=Options.drafts, help="per target pass")
    parser.add_argument("--temperature", type=float, default=Options.temperature, help="0: greedy")
    parser.add_argument("--seed", type=int, default=Options.seed)
    args = parser.parse_args()
    if args.tokens < 1 or args.drafts < 0 or args.temperature < 0:
        parser.error("--tokens must be at least 1, and --drafts and --temperature at least 0")

    tokenizer = AutoTokenizer.from_pretrained(args.target)
    if AutoTokenizer.from_pretrained(args.draft).get_vocab() != tokenizer.get_vocab():
        parser.error(f"{args.draft} and {args.target} do not share a tokenizer")
    prompt = tokenizer.encode(args.prompt)
    if not prompt:
        parser.error("--prompt is empty")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    target, draft = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device).eval()
        for name in (args.target, args.draft)
    )
    needed = len(prompt) + args.tokens + args.drafts
    for model in (target, draft):
        if needed > getattr(model.config, "max_position_embeddings", needed):
            parser.error(f"{needed} positions are more than {model.name_or_path} has")

    options = Options(args.tokens, args.drafts, args.temperature, args.seed)
    new, passes = generate(target, draft, prompt, options, tokenizer.eos_token_id)
    print(tokenizer.decode(prompt + new))
    print(f"\n{len(new)} tokens on {device}: {len(new) / passes:.2f} per target pass")


if __name__ == "__main__":
    main()
