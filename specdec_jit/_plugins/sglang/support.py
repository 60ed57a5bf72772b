"""Decides whether the plugin can serve this SGLang, this server and this step.

If a release had a sampling feature that we do not know, it would silently be ignored. Such a
feature needs arguments or fields, so both have to be exactly those that the plugin was written for.
"""

from pkgutil import resolve_name
from typing import Any

import torch

from ..._jit.spec import OLDEST_ARCH
from ..engine import Unsupported
from . import SGLANG

_SPECULATIVE, _SAMPLING = "sglang.srt.speculative.", "sglang.srt.sampling."

START = "sglang.srt.managers.scheduler:Scheduler.maybe_init_draft_worker"
STAGES = _SAMPLING + "sampling_pipeline:VerifyStep._run_stages"
COMMIT = _SAMPLING + "sampling_pipeline:VerifyStep.commit"
EAGLE = _SPECULATIVE + "eagle_utils:_tree_accept"
DFLASH = _SPECULATIVE + "dflash_utils:compute_dflash_sampling_correct_drafts_and_bonus"
SELECTOR = _SPECULATIVE + "dflash_worker_v2:DFlashWorkerV2._selector_sampling_accept"
DSPARK = _SPECULATIVE + "dspark_components.dspark_verify:accept_draft_tokens"

# The parameters of all that the plugin wraps or calls, and the fields of what describes a step.
_SIGNATURES = {
    START: "self",
    STAGES: "self logits grammar_mask uncommitted_output_ids",
    COMMIT: "self accept logits_output",
    EAGLE: """verify_input batch logits_output next_token_logits vocab_shard sampling_info
        candidates uno_target_max_top_k watermark simulated_acc_len simulated_acc_len_rng
        sparse_bonus_argmax local_keys""",
    DFLASH: """candidates next_token_logits sampling_info max_top_k uniform_top_k_value
        threshold_single threshold_acc uniform_samples uniform_samples_for_final_sampling
        use_sparse_topk""",
    SELECTOR: """self candidates next_token_logits candidate_ids q_rows sampling_info draft_input
        cutoff_verify_lens""",
    DSPARK: """candidates target_logits draft_block sampling_info draft_input gamma
        verify_num_draft_tokens cutoff_layout block_verification rejection_noise""",
    _SPECULATIVE + "dspark_components.dspark_draft:DraftBlockResult": """draft_tokens
        corrected_logits greedy_mask temperatures greedy_draft vocab_shard noise""",
    _SAMPLING + "sampling_batch_info:SamplingFacts": """all_greedy any_greedy need_top_k need_top_p
        need_min_p npu_top_k_top_p_eligible max_top_k grammar watermark penalties logit_bias
        custom_logit_processor sanitize seeded""",
    _SAMPLING + "sampling_batch_info:SamplingBatchInfo": """vocab_size device temperatures top_ps
        top_ks min_ps sampling_seeds penalties watermark request_filtered_rows logit_bias grammars
        custom_params custom_logit_processors watermark_prefill sampling_mask_batch_indices
        sampling_support_logprobs_capture_indices sampling_mask_top_ks facts rids_int
        bootstrap_room_ids_int""",
    _SAMPLING + "penalties:PenaltyTables": "counts lens params stop_token_ids",
    _SAMPLING + "penalties:_RequestParams": """frequency presence repetition min_new_tokens
        stop_token_ids""",
    _SAMPLING + "penalties:PenaltyRows": "pool batch_size rows penalty_indices kinds",
    _SAMPLING + "penalties:PenaltyRows.apply_verify": "self logits verify_rows",
    _SAMPLING + "penalties:PenaltyStatePool.live_tables": "self",
    _SAMPLING + "logit_bias:LogitBiasRows.apply": "self logits rows_per_request",
    "sglang.srt.constrained.base_grammar_backend:GrammarMask": "grammar vocab_mask",
}


def check_release() -> None:
    """Raises `Unsupported`, or `ImportError` or `AttributeError` for something that is missing."""
    SGLANG.check_signatures(_SIGNATURES)


def check_server(scheduler: Any) -> None:
    if scheduler.spec_algorithm.is_none():
        raise Unsupported("it verifies drafts, and this server has no speculative algorithm")
    is_cuda = scheduler.tp_worker.model_runner.device == "cuda" and not torch.version.hip
    if not is_cuda or torch.cuda.get_device_capability() < divmod(OLDEST_ARCH, 10):
        raise Unsupported(f"it needs an NVIDIA GPU from sm_{OLDEST_ARCH}")
    if resolve_name(_SPECULATIVE + "spec_utils:SIMULATE_ACC_LEN") > 0:
        raise Unsupported("it does not support SGLANG_SIMULATE_ACC_LEN")


def is_exact(spec: Any) -> bool:
    """Lower thresholds ask for a lossy rule. A running server can change them."""
    return spec.speculative_accept_threshold_single == spec.speculative_accept_threshold_acc == 1
