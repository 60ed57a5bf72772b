"""Whole vLLM engines, as small as the machine needs them to be."""

import json

from platform_setup import HAS_GPU

from byte_tokenizer import write_tokenizer
from specdec_jit._bench import made_up
from specdec_jit._bench.vllm import PROBE
from specdec_jit._plugins.vllm.port.batch import DraftLists

SHAPE = "small" if HAS_GPU else "tiny"
VOCABULARY = made_up.SHAPES[SHAPE][0]


def arguments(folder, **speculation):
    """The batches and the KV cache are so small that prompts are chunked and requests preempted."""
    made = made_up.vllm_arguments(SHAPE, folder, **speculation)
    write_tokenizer(made["model"], VOCABULARY)
    made |= {"skip_tokenizer_init": False, "disable_log_stats": False, "block_size": 16}
    made |= {"worker_extension_cls": PROBE, "gpu_memory_utilization": 0.02}
    if HAS_GPU:
        return made | {
            "max_model_len": 256,
            "max_num_seqs": 64,
            "max_num_batched_tokens": 384,
            "kv_cache_memory_bytes": 64 << 20,
            "num_gpu_blocks_override": 160,
            "compilation_config": {"cudagraph_capture_sizes": [1, 4, 32, 128, 256]},
        }
    return made | {
        "max_model_len": 48,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 24,
        "kv_cache_memory_bytes": 1 << 20,
        "num_gpu_blocks_override": 5,
        "dtype": "float32",  # the interpreter cannot multiply bfloat16 matrices
        "enforce_eager": True,
        "attention_backend": "TRITON_ATTN",
        "compilation_config": {"custom_ops": ["none"]},
    }


def start(folder, speculation=None, **changes):
    from vllm import LLM

    llm = LLM(**arguments(folder, **speculation or {}) | changes)
    llm.collective_rpc("probe_plant_weights")
    return llm


class WithoutLists:
    """vLLM's own sampler cannot read the plugin's lists, so it takes such drafts as fixed."""

    def __call__(self, logits, batch, *caches):
        return super().__call__(
            logits, batch, *(c for c in caches if not isinstance(c, DraftLists))
        )


def use_sampler(runner, variant, *mixins):
    """Make a runner whose plugin is active use "stock" or "plugin" from its next request on."""
    for sampler in filter(None, (runner.sampler, runner.rejection_sampler)):
        sampler.plugin_class = ours = vars(sampler).get("plugin_class", type(sampler))
        assert ours.__module__.startswith("specdec_jit")
        bases = (ours,) if variant == "plugin" else (WithoutLists, ours.__base__)
        sampler.__class__ = type(ours.__name__, (*mixins, *bases), {})


def has_lists(runner):
    return isinstance(getattr(runner.speculator, "draft_logits", None), DraftLists)


def as_flags(arguments):
    for name, value in arguments.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield from [f"--{flag}"] if value else []
        else:
            yield f"--{flag}={json.dumps(value) if isinstance(value, dict) else value}"


def counted(llm, name):
    return sum(metric.value for metric in llm.get_metrics() if metric.name == f"vllm:{name}")
