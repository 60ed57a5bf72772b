"""vLLM's real samplers without a model, for `python -m specdec_jit check`."""

import dataclasses
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Any

import torch

from . import names

_SLOTS, _LENGTH, _DRAFTS = 256, 64, 3


def made_up_runner(dtype: torch.dtype, size: int, device: torch.device) -> Any:
    """What `Samplers` reads of a model runner with default options and that vocabulary."""
    speculation = object.__new__(resolve_name("vllm.config:SpeculativeConfig"))
    for field in dataclasses.fields(speculation):  # Its constructor would load a model.
        vars(speculation)[field.name] = getattr(field.default, "default", field.default)
    speculation.num_speculative_tokens = _DRAFTS
    config = resolve_name("vllm.config:VllmConfig")()
    config.speculative_config, config.model_config = speculation, SimpleNamespace(head_dtype=dtype)
    make_requests = resolve_name(names.GPU + "states:RequestState")
    requests = make_requests(_SLOTS, _LENGTH, _LENGTH, _DRAFTS, size, device)
    sampler = resolve_name(names.SAMPLER)(
        config, _SLOTS, size, device, req_states=requests, num_speculative_tokens=_DRAFTS + 1
    )
    verifier = resolve_name(names.VERIFIER)(sampler, speculation, device)
    return SimpleNamespace(
        sampler=sampler, rejection_sampler=verifier, speculator=None, vllm_config=config
    )
