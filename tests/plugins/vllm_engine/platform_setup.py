"""Import this before vLLM. It sets the plugin's switch, and keeps the engine on this machine.

Where there is no GPU, it also lets vLLM's GPU worker and model runner run on CPU tensors, with
their Triton kernels interpreted.
"""

import dataclasses
import os
import sys
from types import ModuleType, SimpleNamespace

import numpy as np
import torch

from specdec_jit._bench.made_up import LOOPBACK
from specdec_jit._ops import drafter_heads as heads

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")

os.environ.update(LOOPBACK, HF_HUB_OFFLINE="1", VLLM_USE_FLASHINFER_SAMPLER="0")
os.environ.setdefault("SPECDEC_JIT_PLUGIN", "1")

# vLLM looks these kernels up when it is imported, and a model without custom ops calls none.
UNUSED_KERNELS = """dynamic_per_token_scaled_fp8_quant dynamic_scaled_fp8_quant fused_add_rms_norm
    fused_add_rms_norm_static_fp8_quant fused_qk_norm_rope rms_norm_dynamic_per_token_quant
    rms_norm_static_fp8_quant rotary_embedding silu_and_mul silu_and_mul_per_block_quant
    silu_and_mul_quant static_scaled_fp8_quant"""


def answer(owner, names, value, bind=lambda function: function):
    for name in names.split():
        setattr(owner, name, bind(lambda *args, **kwargs: value))


class LoopIndex(int):
    def to(self, dtype):
        return int(self)


def interpret_triton():
    """Also fills the gaps in Triton's interpreter that vLLM's kernels run into."""
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    def set_after(patcher, name, value):
        patch = getattr(interpreter, patcher)

        def extended(owner, scope):
            patch(owner, scope)
            scope.set_attr(owner, name, value)

        setattr(interpreter, patcher, extended)

    set_after("_patch_lang_tensor", "__index__", lambda self: int(self.handle.data.item()))
    set_after("_patch_lang_core", "range", lambda *limits, **_: map(LoopIndex, range(*limits)))

    def as_numbers(handle):  # the interpreter would compare the bits of bfloat16 as integers
        if handle.dtype != tl.bfloat16:
            return handle
        values = (handle.data.astype(np.uint32) << 16).view(np.float32)
        return interpreter.TensorHandle(values, tl.float32)

    def giving_booleans(compare):
        return lambda builder, *handles: interpreter.TensorHandle(
            compare(builder, *map(as_numbers, handles)).data.astype(bool), tl.int1
        )

    for name, method in list(vars(interpreter.InterpreterBuilder).items()):
        if name.startswith(("create_icmp", "create_fcmp")):
            setattr(interpreter.InterpreterBuilder, name, giving_booleans(method))
    libdevice.isnan = lambda x: x != x
    libdevice.log1p = lambda x: tl.core.tensor(
        interpreter.TensorHandle(np.log1p(x.handle.data), x.handle.dtype), x.type
    )


def spare_the_interpreter():
    """It spends half its time on work that changes no result."""
    from triton.runtime import interpreter

    # It looks for integer overflows, but reports them only in its debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    # It patches the language again for each device function that a kernel calls.
    patch, scope, patched = interpreter._patch_lang, interpreter._LangPatchScope, set()

    def once_a_launch(function):
        is_new = function.__module__ not in patched
        patched.add(function.__module__)
        return patch(function) if is_new else scope()

    interpreter._patch_lang = once_a_launch
    scope.restore = lambda self, restore=scope.restore: (patched.clear(), restore(self))


def pose_as_an_h100():
    properties = SimpleNamespace(
        name="NVIDIA H100 80GB HBM3",
        major=9,
        minor=0,
        total_memory=80 << 30,
        multi_processor_count=132,
        shared_memory_per_block_optin=227 << 10,
        L2_cache_size=50 << 20,
    )
    answer(torch.cuda, "get_device_properties", properties)
    answer(torch.cuda, "get_device_capability", (9, 0))
    answer(torch.cuda, "get_device_name", properties.name)
    for name in ("vllm._C_stable_libtorch", "vllm.vllm_flash_attn._vllm_fa3_C"):
        sys.modules[name] = ModuleType(name)
    for kind in ("fp8", "block_fp8", "fp4"):
        answer(torch.ops._C, f"cutlass_scaled_mm_supports_{kind}", False)
    for name in UNUSED_KERNELS.split():
        setattr(torch.ops._C, name, SimpleNamespace(default=name))
    from vllm import platforms

    answer(platforms, "resolve_current_platform_cls_qualname", "vllm.platforms.cuda.CudaPlatform")
    platforms._current_platform = None
    from vllm.platforms.cuda import CudaPlatformBase as Platform

    Platform.device_type = Platform.device_name = "cpu"
    Platform.simple_compile_backend = "eager"
    Platform.dispatch_key, Platform.dist_backend = "CPU", "gloo"
    answer(Platform, "is_pin_memory_available", False, classmethod)
    answer(Platform, "get_current_memory_usage", 0, classmethod)
    answer(Platform, "device_count", 2, classmethod)
    answer(Platform, "set_device", None, classmethod)
    del Platform.get_device_communicator_cls, Platform.use_custom_op_collectives  # leaves gloo's
    import vllm.v1.worker.cpu.shm  # noqa: F401  It stands in for streams, events and pinned memory.
    from vllm.config.kernel import IrOpPriorityConfig
    from vllm.v1.sample.ops import topk_topp_triton

    in_torch = IrOpPriorityConfig.with_default(["native"])
    answer(Platform, "get_default_ir_op_priority", in_torch, classmethod)
    # The filter kernel of 0.36 refuses CPU tensors, as do the older ones for small batches.
    topk_topp_triton._SPLIT_MAX_BATCH = 0
    answer(topk_topp_triton, "_supported_device", False)
    answer(torch.accelerator, "current_device_index memory_reserved memory_allocated", 0)
    answer(torch.accelerator, "max_memory_allocated reset_peak_memory_stats empty_host_cache", 0)
    answer(torch.accelerator, "memory_stats", {})
    answer(torch.cuda.memory, "get_allocator_backend", "")
    answer(torch.cuda, "current_device is_current_stream_capturing", 0)


def start_workers_on_the_cpu():
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
    from vllm.v1.worker import gpu_worker

    def init_device(self):
        self.device, self.localized_resources = DEVICE, None
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, 0, "gloo"
        )
        self.init_snapshot = SimpleNamespace(free_memory=16 << 30, total_memory=16 << 30)
        self.requested_memory = 8 << 30
        self._init_workspace_and_model_runner()

    gpu_worker.Worker.init_device = init_device
    answer(gpu_worker.Worker, "shutdown", None)
    # A sharded embedding has a path in torch beside its kernel.
    VocabParallelEmbedding.use_fused_embedding = property(lambda _: False, lambda *_: None)
    answer(gpu_worker, "kernel_warmup", None)


if not HAS_GPU:
    interpret_triton()
    spare_the_interpreter()
    pose_as_an_h100()
    start_workers_on_the_cpu()
    heads.LEAST_BYTES, heads.LEAST_TOKENS_A_ROW = 0, 1  # so that a tiny drafter gets a `DraftHead`
