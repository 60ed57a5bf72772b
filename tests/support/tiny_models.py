"""Small random language models, and what a call of `generate` on them needs."""

import torch
import transformers as hf

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
PROMPTS = [[0, 0, 0, 1], [3, 1, 2, 2], [0, 0, 2, 1]]
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
_LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    **{f"linear_{part}_head_dim": 4 for part in ("key", "value")},
    **{f"linear_num_{part}_heads": 2 for part in ("key", "value")},
}
# The settings of models that take no tree: recurrent, convolutional, chunked and ALiBi layers.
UNUSUAL = {
    "qwen3_5_text": _LINEAR,
    "qwen3_next": _LINEAR | _EXPERTS | {"shared_expert_intermediate_size": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "llama4_text": {
        "attention_chunk_size": 5,
        "no_rope_layers": [1, 0],
        "head_dim": 8,
        "intermediate_size_mlp": 16,
        "num_local_experts": 2,
    },
    "mamba": {"state_size": 4},
    "bloom": {},
}


def model(kind="gpt2", vocab_size=11, attention=None, **more):
    ids = {"bos_token_id": 0, "eos_token_id": None, "pad_token_id": 0}
    if kind != "gpt2":
        more = {"intermediate_size": 32, "num_key_value_heads": 1} | more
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


def inputs(prompts=PROMPTS, **more):
    ids = torch.as_tensor(prompts)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "max_new_tokens": 24} | more


class Recorder(list):
    """A streamer."""

    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")
