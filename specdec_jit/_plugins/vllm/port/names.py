"""The releases that were tested, and the classes, attributes and fields whose meaning we know."""

from ...core.engine import Engine

GPU = "vllm.v1.worker.gpu."
_RULES = """sample.sampler sample.states sample.logit_bias sample.penalties sample.min_p
    sample.gumbel sample.logprob sample.output spec_decode.rejection_sampler
    spec_decode.rejection_sampler_utils"""

VLLM = Engine(
    "vLLM",
    tested={
        "0.34.0": "a152a73b84c80063",
        "0.35.0": "adbcb614c5b8aaf8",
        "0.36.0": "8ca0f36169a1e335",
    },
    modules=[*(GPU + name for name in _RULES.split()), "vllm.v1.sample.ops.topk_topp_sampler"],
)

SAMPLER = GPU + "sample.sampler:Sampler"
WATERMARK_SAMPLER = "vllm.v1.watermarking.gpu_sampler:GPUWatermarkSampler"
VERIFIER = GPU + "spec_decode.rejection_sampler:RejectionSampler"
STATES = GPU + "sample.states:SamplingStates"
BIASES = GPU + "sample.logit_bias:LogitBiasState"
PENALTIES = GPU + "sample.penalties:PenaltiesState"
REQUEST = "vllm.sampling_params:SamplingParams"
BATCH = GPU + "input_batch:InputBatch"
CONTEXT = GPU + "sample.logits_processor:LogitsContext"
OUTPUT = GPU + "sample.output:SamplerOutput"
CACHE = GPU + "spec_decode.draft_logits:DraftLogitsCache"
PROCESSOR = "vllm.model_executor.layers.logits_processor:LogitsProcessor"
DSPARK = GPU + "spec_decode.dspark.speculator:DSparkSpeculator"

# The speculators that draw all their drafts in `sample_draft`. Their subclasses may not.
SPECULATORS = [
    f"{GPU}spec_decode.{module}.speculator:{name}Speculator"
    for module, name in [
        ("eagle", "Eagle"),
        ("mtp", "MTP"),
        ("gemma4", "Gemma4"),
        ("multi_module_mtp", "MultiModuleMTP"),
        ("standalone_ar", "StandaloneAR"),
        ("dflash", "DFlash"),
    ]
]

# A release need not have all of these, unless the port reads them.
KNOWN = {
    SAMPLER: """logprobs_mode compute_nans use_fp64_gumbel req_states sampling_states
        penalties_state logits_processors logprob_token_ids_state thinking_budget_state
        trace_replay_state needs_logits_processing may_mask_logits num_speculative_tokens
        return_sampling_mask use_flashinfer use_xpu_sampler watermarker watermarking
        deduplicate_contexts deduplicate_contexts_max_history""",
    STATES: """max_num_reqs vocab_size temperature top_k top_p min_p seeds seeds_set num_logprobs
        draft_temperature draft_temperature_scale""",
    BIASES: """prompt_len_np num_allowed_token_ids allowed_token_ids num_logit_bias
        logit_bias_token_ids logit_bias min_lens num_stop_token_ids restore_when_all_masked
        stop_token_ids use_logit_bias""",
    PENALTIES: """req_states device repetition_penalty frequency_penalty presence_penalty
        use_penalty prompt_bin_mask output_bin_counts _new_penalties_reqs""",
    VERIFIER: """sampler watermark_key num_speculative_steps enable_adaptive_verification
        use_block_verification fly_window_size fly_entropy_threshold fly_entropy_top_k
        synthetic_conditional_rates""",
    REQUEST: """n presence_penalty frequency_penalty repetition_penalty temperature watermarking
        top_p top_k min_p seed stop stop_token_ids ignore_eos max_tokens min_tokens logprobs
        prompt_logprobs prompt_logprob_token_ids prompt_logprob_start logprob_token_ids
        flat_logprobs detokenize skip_special_tokens spaces_between_special_tokens
        include_stop_str_in_output output_kind stream_interval skip_clone output_text_buffer_length
        _eos_token_id _all_stop_token_ids _watermarking_skipped _stop_token_ids_set
        structured_outputs logit_bias allowed_token_ids extra_args bad_words _bad_words_token_ids
        _detokenize_logprobs skip_reading_prefix_cache thinking_token_budget repetition_detection
        routed_experts_prompt_start trace_decode_token_ids""",
    BATCH: """num_reqs idx_mapping idx_mapping_np expanded_idx_mapping expanded_local_pos input_ids
        positions logits_indices seq_lens seq_lens_cpu_upper_bound cu_num_logits
        cu_num_logits_np""",
    CONTEXT: """idx_mapping idx_mapping_np expanded_idx_mapping expanded_local_pos input_ids pos
        seq_lens_upper_bound_np""",
    OUTPUT: "sampled_token_ids logprobs_tensors num_nans num_sampled num_rejected",
    CACHE: "assign owners_of stale_drafts",
}

# What a default configuration takes from the real one: its sizes, and the options that we follow.
FOLLOWED_OPTIONS = """max_model_len max_num_seqs max_num_batched_tokens dtype method
    num_speculative_tokens draft_sample_method rejection_sample_method
    enable_adaptive_verification logprobs_mode"""

LOGPROBS_MODES = "raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"
