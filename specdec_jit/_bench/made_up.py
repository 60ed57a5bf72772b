"""A target model and an EAGLE drafter with made-up weights, so that engines need no download.

Each token gets a few likely successors, which the drafter knows as well. The target's layers then
shift them by context. So rows are peaked, as a trained model's are, and drafts often stand.
"""

import json
from pathlib import Path
from typing import Any

import torch

# Keeps an engine from reporting its use, and from listening or probing beyond this machine.
LOOPBACK = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}

# Vocabulary, hidden size, feed-forward size, layers, attention heads and key-value heads.
SHAPES = {
    "8b": (128256, 4096, 14336, 32, 32, 8),
    "4b": (248320, 2560, 9216, 32, 16, 4),
    "0.6b": (151936, 1024, 3072, 28, 16, 8),
    "small": (50304, 1024, 1024, 2, 8, 8),
    "tiny": (512, 256, 64, 1, 2, 2),
}
_SUCCESSOR_LOGITS = (20, 17, 16, 15, 14, 13, 12, 12)
_SPREAD_OF_OTHERS = 2.2


def _write_configurations(shape: str, folder: Path, drafter: str) -> None:
    vocabulary, hidden, feed_forward, layers, heads, kv_heads = SHAPES[shape]
    common = {
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": feed_forward,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": min(128, hidden // 8),
        "dtype": "bfloat16",
    }
    for name, architecture, kind, depth in (
        ("target", "Qwen3ForCausalLM", "qwen3", layers),
        ("draft", drafter, "llama", 1),
    ):
        own = {"architectures": [architecture], "model_type": kind, "num_hidden_layers": depth}
        (folder / name).mkdir(parents=True, exist_ok=True)
        (folder / name / "config.json").write_text(json.dumps(common | own))


def vllm_arguments(shape: str, folder: Path, **speculation: Any) -> dict[str, Any]:
    """Write the two models into `folder`, and return the arguments of `vllm.LLM`."""
    _write_configurations(shape, folder, "EagleLlamaForCausalLM")
    drafter = {"method": "eagle", "model": str(folder / "draft"), "num_speculative_tokens": 3}
    return {
        "model": str(folder / "target"),
        "speculative_config": drafter | speculation,
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "max_model_len": 1024,
        "enable_prefix_caching": False,
    }


def sglang_arguments(shape: str, folder: Path) -> dict[str, Any]:
    """Write the two models into `folder`, and return the arguments of `sglang.Engine`."""
    _write_configurations(shape, folder, "LlamaForCausalLMEagle")
    return {
        "model_path": str(folder / "target"),
        "speculative_algorithm": "EAGLE",
        "speculative_draft_model_path": str(folder / "draft"),
        "speculative_num_steps": 3,
        "speculative_eagle_topk": 1,
        "speculative_num_draft_tokens": 4,
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "context_length": 1024,
        "disable_radix_cache": True,
    }


@torch.no_grad()
def plant_weights(target: Any, draft: Any) -> None:
    """Overwrite the dummy weights of a worker's models. `draft` is an EAGLE drafter or None."""
    torch.manual_seed(0)
    layer_gain = 0.5 / len(target.model.layers) ** 0.5
    for name, weight in [*(draft.named_parameters() if draft else ()), *target.named_parameters()]:
        if weight.dim() == 1:
            weight.fill_(not name.endswith("bias"))
            continue
        adds_to_residual = "o_proj" in name or "down_proj" in name
        weight.normal_(0, (layer_gain if adds_to_residual else 1) / weight.shape[1] ** 0.5)
    embedding, head = target.model.embed_tokens.weight.normal_(), target.lm_head.weight
    tokens, width = embedding.shape
    planted_variance = sum(logit**2 for logit in _SUCCESSOR_LOGITS) / width
    head *= max(_SPREAD_OF_OTHERS**2 - planted_variance, 0) ** 0.5
    for logit in _SUCCESSOR_LOGITS:
        head.add_(embedding[torch.randperm(tokens, device=head.device)], alpha=logit / width)
    if draft:
        draft.model.fc.weight.copy_(torch.eye(width, 2 * width))  # it sees only the token


def follow_weights(heads: Any) -> None:
    """Pass as many steps as the plugin's draft heads take to notice new weights."""
    for _ in range(16):
        heads.note_step()


def prompts(count: int, length: int, vocabulary: int = 500) -> list[list[int]]:
    ids = torch.randint(vocabulary, (count, length), generator=torch.Generator().manual_seed(0))
    return ids.tolist()
