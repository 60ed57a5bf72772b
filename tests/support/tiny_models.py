"""Small random language models."""

import torch
import transformers as hf

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
PROMPTS = [[0, 0, 0, 1], [3, 1, 2, 2], [0, 0, 2, 1]]


def model(kind="gpt2", vocab_size=11, attention="sdpa", **more):
    ids = {"bos_token_id": 0, "eos_token_id": None, "pad_token_id": 0}
    if kind != "gpt2":
        more |= {"intermediate_size": 32, "num_key_value_heads": 1}
    made = hf.AutoConfig.for_model(
        kind, vocab_size=vocab_size, initializer_range=0.5, **SIZES | ids | more
    )
    return hf.AutoModelForCausalLM.from_config(made, attn_implementation=attention).eval()


def pair(kind="gpt2", **more):
    """A target, and a drafter that agrees with it about half the time."""
    target, draft = model(kind, **more), model(kind, **more)
    draft.load_state_dict(
        {k: v + 0.1 * torch.randn_like(v) for k, v in target.state_dict().items()}
    )
    return target, draft
