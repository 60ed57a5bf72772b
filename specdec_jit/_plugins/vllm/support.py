"""Decides whether the plugin can serve a worker.

The plugin stands in for two of vLLM's classes. If a release gave them a sampling feature that we do
not know, it would silently be ignored. Such a feature needs state or arguments, so both have to be
exactly those of the vLLM that the plugin was written for.
"""

import dataclasses
from operator import attrgetter
from pkgutil import resolve_name
from typing import Any

from ..._jit.spec import OLDEST_ARCH
from ..engine import Unsupported
from . import VLLM

_GPU = "vllm.v1.worker.gpu."
_SAMPLER = _GPU + "sample.sampler:Sampler"
_STATES = _GPU + "sample.states:SamplingStates"
_BIASES = _GPU + "sample.logit_bias:LogitBiasState"
_PENALTIES = _GPU + "sample.penalties:PenaltiesState"
_REJECTION_SAMPLER = _GPU + "spec_decode.rejection_sampler:RejectionSampler"
_WATERMARK_SAMPLER = "vllm.v1.watermarking.gpu_sampler:GPUWatermarkSampler"
_SPECULATOR = _GPU + "spec_decode.speculator:DraftModelSpeculator"

# The speculators that draw all their drafts in `sample_draft`. Their subclasses may not.
SPECULATORS = [
    f"{_GPU}spec_decode.{module}.speculator:{name}Speculator"
    for module, name in [
        ("eagle", "Eagle"),
        ("mtp", "MTP"),
        ("gemma4", "Gemma4"),
        ("multi_module_mtp", "MultiModuleMTP"),
        ("standalone_ar", "StandaloneAR"),
        ("dflash", "DFlash"),
    ]
]

# The parameters of all that the plugin replaces, calls or constructs.
_SIGNATURES = {
    _SAMPLER + ".__call__": "self logits input_batch",
    _SAMPLER + ".apply_staged_writes": "self",
    _SAMPLER + ".get_logprobs_dims": "self idx_mapping_np",
    _REJECTION_SAMPLER + ".__call__": "self logits input_batch draft_logits",
    _SPECULATOR + ".sample_draft": """self hidden_states sample_src_positions idx_mapping
        temperature seeds draft_step draft_logits spec_step_idx num_steps""",
    _SPECULATOR + ".compute_draft_logits": "self hidden_states spec_step_idx",
    _SPECULATOR + "._maybe_predict_acceptance": "self logits idx_mapping draft_step",
    _SPECULATOR + "._init_draft_logits": "self target_model",
    _STATES + ".apply_temperature": "self logits expanded_idx_mapping idx_mapping_np",
    _STATES + ".apply_min_p": "self logits expanded_idx_mapping idx_mapping_np",
    _STATES + ".apply_top_k_top_p": "self logits expanded_idx_mapping idx_mapping_np",
    _GPU + "sample.thinking_budget:ThinkingBudgetState.add_request": "self req_idx sampling_params",
    _GPU + "sample.thinking_budget:ThinkingBudgetState.apply": "self logits ctx",
    _GPU + "sample.logits_processor:LogitsProcessor.add_request": "self req_idx sampling_params",
    _GPU + "sample.logits_processor:LogitsProcessor.apply": "self logits ctx",
    _GPU + "sample.logits_processor:LogitsContext": """expanded_idx_mapping idx_mapping
        idx_mapping_np expanded_local_pos input_ids pos seq_lens_upper_bound_np""",
    _GPU + "sample.output:SamplerOutput": """sampled_token_ids logprobs_tensors num_nans
        num_sampled num_rejected sampling_mask_tensors""",
    _GPU + "sample.logprob:compute_topk_scores": """logits num_logprobs sampled_token_ids
        cu_num_logits logprob_token_ids_state expanded_idx_mapping max_per_req_token_ids
        logits_mode""",
    _GPU + "input_batch:get_num_sampled_and_rejected": """num_sampled seq_lens cu_num_logits
        idx_mapping prefill_len""",
    _GPU + "metrics.logits:get_num_nans": "logits",
    _GPU + "spec_decode.rejection_sampler:get_max_chunk_logits": "vocab_size",
    "vllm.v1.outputs:LogprobsTensors": """logprob_token_ids logprobs selected_token_ranks
        cu_num_generated_tokens cu_num_generated_tokens_tensor""",
    "vllm.utils.torch_utils:async_tensor_h2d": "data device dtype out",
    _GPU + "buffer_utils:UvaBuffer": "size dtype",
}

_SAMPLER_STATE = """logprobs_mode compute_nans use_fp64_gumbel req_states sampling_states
    penalties_state logits_processors logprob_token_ids_state thinking_budget_state
    trace_replay_state needs_logits_processing may_mask_logits num_speculative_tokens
    return_sampling_mask use_flashinfer use_xpu_sampler"""

# The attributes of each class's instances.
_STATE = {
    _SAMPLER: _SAMPLER_STATE,
    _WATERMARK_SAMPLER: _SAMPLER_STATE
    + " watermarker deduplicate_contexts deduplicate_contexts_max_history watermarking",
    _STATES: "max_num_reqs vocab_size temperature top_k top_p min_p seeds seeds_set num_logprobs",
    _BIASES: """prompt_len_np num_allowed_token_ids allowed_token_ids num_logit_bias
        logit_bias_token_ids logit_bias min_lens num_stop_token_ids restore_when_all_masked
        stop_token_ids use_logit_bias""",
    _PENALTIES: """req_states device repetition_penalty frequency_penalty presence_penalty
        use_penalty prompt_bin_mask output_bin_counts _new_penalties_reqs""",
    _REJECTION_SAMPLER: """sampler watermark_key num_speculative_steps
        enable_adaptive_verification use_block_verification fly_window_size fly_entropy_threshold
        fly_entropy_top_k synthetic_conditional_rates""",
}

_BATCH_FIELDS = """num_reqs idx_mapping idx_mapping_np expanded_idx_mapping expanded_local_pos
    seq_lens seq_lens_cpu_upper_bound input_ids positions logits_indices cu_num_logits
    cu_num_logits_np"""

_LOGPROBS_MODES = ("raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits")


def check_worker(worker: Any) -> bool:
    """Return whether the worker samples at all: only the last stage of a pipeline does.

    Raises:
        Unsupported: if it does, and the plugin cannot do that for it.
        ImportError, AttributeError: if this vLLM lacks something that the plugin uses.
    """
    runner = worker.model_runner
    _check_runner(runner)
    if runner.sampler is None:
        return False
    _check_hooks(worker)
    _check_options(runner.sampler, runner.rejection_sampler)
    return True


def _check_runner(runner: Any) -> None:
    platform = resolve_name("vllm.platforms:current_platform")
    if not (platform.is_cuda() and platform.has_device_capability(OLDEST_ARCH)):
        raise Unsupported(f"it needs an NVIDIA GPU from sm_{OLDEST_ARCH}")
    if type(runner) is not resolve_name(_GPU + "model_runner:GPUModelRunner"):
        raise Unsupported(f"it does not support the model runner {type(runner).__qualname__}")
    if runner.is_pooling_model:
        raise Unsupported("a pooling model samples no tokens")


def _check_hooks(worker: Any) -> None:
    runner = worker.model_runner
    _check_state(runner.sampler, _SAMPLER, _WATERMARK_SAMPLER)
    _check_state(runner.sampler.sampling_states, _STATES)
    # Our launch stands in for the first two processors, and applies their edits in this order.
    processors = runner.sampler.logits_processors[:2]
    if list(map(type, processors)) != [resolve_name(_BIASES), resolve_name(_PENALTIES)]:
        raise VLLM.differs("its first logits processors are not the biases and the penalties")
    for processor in processors:
        _check_state(processor, _BIASES, _PENALTIES)
    if runner.rejection_sampler is not None:
        _check_state(runner.rejection_sampler, _REJECTION_SAMPLER)
    VLLM.check_signatures(_SIGNATURES)
    fields = {
        field.name for field in dataclasses.fields(resolve_name(_GPU + "input_batch:InputBatch"))
    }
    if missing := set(_BATCH_FIELDS.split()) - fields:
        raise VLLM.differs(f"InputBatch lacks {', '.join(sorted(missing))}")
    # Making the plugin reads all else that it needs, but these are first read later.
    attrgetter("compile_or_warm_up_model")(worker)
    attrgetter("index_to_req_id", "prompt_len.np")(runner.req_states)
    if (cache := getattr(runner.speculator, "draft_logits", None)) is not None:
        attrgetter("values", "row_mapping")(cache)


def _check_state(instance: Any, *classes: str) -> None:
    known = next((name for name in classes if type(instance) is resolve_name(name)), None)
    if known is None:
        raise Unsupported(f"the model brings its own {type(instance).__qualname__}")
    if changed := set(vars(instance)) ^ set(_STATE[known].split()):
        raise VLLM.differs(f"{type(instance).__name__} gained or lost {', '.join(sorted(changed))}")


def _check_options(sampler: Any, rejection_sampler: Any) -> None:
    """With one of these options, every request would need vLLM's own sampler."""
    options = {
        f"logprobs_mode {sampler.logprobs_mode}": sampler.logprobs_mode not in _LOGPROBS_MODES,
        "use_fp64_gumbel": sampler.use_fp64_gumbel,
        "return_sampling_mask": sampler.return_sampling_mask,
    }
    if rejection_sampler is not None:
        options["synthetic acceptance"] = rejection_sampler.synthetic_conditional_rates is not None
        options["FLy verification"] = rejection_sampler.fly_window_size > 0
    for option, is_used in options.items():
        if is_used:
            raise Unsupported(f"it does not support {option}")
