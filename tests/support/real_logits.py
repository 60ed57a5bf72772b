"""Logits of GPT-2 and DistilGPT-2 on real drafts.

For a GPU machine that cannot download models, save them with
`python tests/support/real_logits.py FILE`, and set SPECDEC_JIT_TEST_LOGITS=FILE there.
"""

import functools
import os
import sys

import pytest
import torch

PROMPTS = [
    "The history of computing began",
    "def fibonacci(n):\n    if n <",
    "One, two, three, four,",
    "The President of the United",
    "She opened the door and",
    "Preheat the oven to 350",
    "To be, or not to",
    "Prices rose by 3.2 percent in",
]


@functools.cache
def models():
    transformers = pytest.importorskip("transformers")
    names = "openai-community/gpt2", "distilbert/distilgpt2"
    try:
        with torch.device("cpu"):
            pair = [
                transformers.AutoModelForCausalLM.from_pretrained(name).eval() for name in names
            ]
        return *pair, transformers.AutoTokenizer.from_pretrained(names[0])
    except OSError as error:
        pytest.skip(f"the models cannot be downloaded: {error}")


@torch.no_grad()
def record(drafts=4):
    target, draft, tokenizer = models()
    generator, steps = torch.Generator().manual_seed(0), []
    for prompt in PROMPTS:
        text = torch.tensor([tokenizer.encode(prompt)])
        for _ in range(drafts):
            law = draft(text).logits[:, -1].softmax(-1)
            text = torch.cat([text, law.multinomial(1, generator=generator)], 1)
        p, q = (model(text).logits[:, -drafts - 1 :] for model in (target, draft))
        steps.append((p, text[:, -drafts:], q[:, :-1]))
    names = "target_logits", "draft_tokens", "draft_logits"
    return dict(zip(names, map(torch.cat, zip(*steps, strict=True)), strict=True))


@functools.cache
def load():
    """Arguments of `verify_chain`, on the CPU."""
    saved = os.environ.get("SPECDEC_JIT_TEST_LOGITS")
    with torch.device("cpu"):
        return torch.load(saved) if saved else record()


if __name__ == "__main__":
    torch.save(record(), sys.argv[1])
