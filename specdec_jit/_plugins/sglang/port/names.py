"""The releases that were tested, and the functions, classes and fields whose meaning we know."""

from ...core.engine import Engine

SPECULATIVE, SAMPLING = "sglang.srt.speculative.", "sglang.srt.sampling."

SGLANG = Engine(
    "SGLang",
    tested={"1.0.1": "1551c8a68b49bae7"},
    modules=[
        *(SAMPLING + name for name in ("sampling_pipeline", "sampling_params_pool", "penalties")),
        *(SPECULATIVE + name for name in ("eagle_utils", "dflash_utils", "dflash_worker_v2")),
        SPECULATIVE + "eagle_worker_v2",
        SPECULATIVE + "dspark_components.dspark_verify",
        SAMPLING + "verify_accept",
        "sglang.srt.layers.logprob_processor",
        "sglang.srt.layers.sampling_renorm",
        "sglang.kernels.ops.speculative.verify_sampling",
        "sglang.kernels.ops.speculative.dspark.dspark_accept",
    ],
)

START = "sglang.srt.managers.scheduler:Scheduler.maybe_init_draft_worker"
ADJUST = SAMPLING + "sampling_pipeline:VerifyStep.adjust"
STAGES = SAMPLING + "sampling_pipeline:VerifyStep._run_stages"
COMMIT = SAMPLING + "sampling_pipeline:VerifyStep.commit"
EAGLE = SPECULATIVE + "eagle_utils:_tree_accept"
DFLASH = SPECULATIVE + "dflash_utils:compute_dflash_sampling_correct_drafts_and_bonus"
SELECTOR = SPECULATIVE + "dflash_worker_v2:DFlashWorkerV2._selector_sampling_accept"
DSPARK = SPECULATIVE + "dspark_components.dspark_verify:accept_draft_tokens"
ACCEPTS = EAGLE, DFLASH, SELECTOR, DSPARK

PROCESSOR = "sglang.srt.layers.logits_processor:LogitsProcessor"
DFLASH_SAMPLER = SPECULATIVE + "dflash_worker_v2:_DflashDraftSampler"
DFLASH_WORKER = SPECULATIVE + "dflash_worker_v2:DFlashWorkerV2"
EAGLE_WORKER = SPECULATIVE + "eagle_worker_v2"
SEED_OF = SAMPLING + "sampling_params_pool:_seed"
PLAIN_RUNTIME = SPECULATIVE + "eagle_megakernel:STOCK_EAGLE_DRAFT_RUNTIME"
REQUEST = SAMPLING + "sampling_params:SamplingParams"
INFO = SAMPLING + "sampling_batch_info:SamplingBatchInfo"
FACTS = SAMPLING + "sampling_batch_info:SamplingFacts"
STEP = SAMPLING + "sampling_pipeline:VerifyStep"
ROWS = SAMPLING + "verify_rows:VerifyRows"
PENALTY_ROWS = SAMPLING + "penalties:PenaltyRows"
BIAS_ROWS = SAMPLING + "logit_bias:LogitBiasRows"
BLOCK = SPECULATIVE + "dspark_components.dspark_draft:DraftBlockResult"
TREE = SPECULATIVE + "eagle_info:EagleVerifyInput"

# For each: the parameters or fields that the port reads, and the others that it knows to be
# harmless. A step that uses any further one is SGLang's.
KNOWN = {
    STAGES: ("self logits grammar_mask", "uncommitted_output_ids"),
    EAGLE: (
        "verify_input batch next_token_logits vocab_shard sampling_info candidates",
        """logits_output uno_target_max_top_k watermark simulated_acc_len simulated_acc_len_rng
        sparse_bonus_argmax local_keys""",
    ),
    DFLASH: (
        "candidates next_token_logits sampling_info",
        """max_top_k uniform_top_k_value use_sparse_topk threshold_single threshold_acc
        uniform_samples uniform_samples_for_final_sampling""",
    ),
    SELECTOR: (
        "self candidates next_token_logits candidate_ids q_rows sampling_info cutoff_verify_lens",
        "draft_input",
    ),
    DSPARK: (
        "candidates target_logits draft_block sampling_info cutoff_layout block_verification",
        "draft_input gamma verify_num_draft_tokens rejection_noise",
    ),
    INFO: (
        """temperatures top_ps top_ks min_ps sampling_seeds penalties logit_bias facts
        sampling_mask_batch_indices""",
        """vocab_size device watermark request_filtered_rows grammars custom_params
        custom_logit_processors watermark_prefill sampling_support_logprobs_capture_indices
        sampling_mask_top_ks rids_int bootstrap_room_ids_int""",
    ),
    FACTS: (
        "all_greedy need_top_k need_top_p need_min_p watermark custom_logit_processor sanitize",
        "any_greedy npu_top_k_top_p_eligible max_top_k grammar penalties logit_bias seeded",
    ),
    REQUEST: (
        "",
        """max_new_tokens stop stop_token_ids stop_regex temperature top_p top_k min_p
        frequency_penalty presence_penalty repetition_penalty min_new_tokens n beam_width
        json_schema regex ebnf structural_tag ignore_eos skip_special_tokens
        spaces_between_special_tokens no_stop_trim stream_interval logit_bias sampling_seed
        custom_params watermark stop_strs stop_regex_strs stop_str_max_len stop_regex_max_len
        is_normalized ebnf_full_assistant""",
    ),
    STEP: ("batch rows watermark", ""),
    PENALTY_ROWS: ("pool batch_size rows penalty_indices", "kinds"),
    BIAS_ROWS: ("rows token_ids values", ""),
    BLOCK: (
        "corrected_logits temperatures greedy_draft vocab_shard",
        "draft_tokens greedy_mask noise",
    ),
}

# Of these, the port asks only that they have what it reads.
_LINKS = "tree_topk max_tree_depth retrieve_next_token retrieve_next_sibling"
READ = {
    ROWS: "draft_tokens next_child width is_block",
    TREE: _LINKS + " draft_probs",
    SPECULATIVE + "ngram_info:NgramVerifyInput": _LINKS,
    SPECULATIVE + "ragged_verify:RaggedVerifyLayout": "verify_lens",
    SAMPLING + "penalties:PenaltyTables": "counts lens params stop_token_ids",
    SAMPLING + "penalties:PenaltyStatePool": "live_tables",
    "sglang.srt.constrained.base_grammar_backend:GrammarMask": "vocab_mask apply",
    "sglang.srt.managers.schedule_batch:ScheduleBatch": """reqs seq_lens sampling_info
        spec_algorithm return_logprob""",
}

# The methods of an EAGLE drafter that the port wraps, with their first parameters.
DRAFTING = {
    "_run_draft_extend_for_prefill": "batch",
    "_draft_extend_for_decode": "batch batch_result",
    "draft_forward": "forward_batch",
    "draft": "batch",
}
ARGMAX_PARAMETERS = "next_token_logits positions draft_tokens draft_token_column"

# The methods that the port calls, with the parameters that it gives them in this order.
CALLED = {
    PENALTY_ROWS + ".apply_verify": "self logits verify_rows",
    BIAS_ROWS + ".apply": "self logits rows_per_request",
}
