// A table of fields for each export of the adapters and the plugins. abi/ops.h explains the form.
#pragma once

#include "abi/ops.h"

namespace specdec::fields {

// ops/from_probs

// What SGLang's and TokenSpeed's calls share. Errors use their names, in SGLang's spelling.
struct Candidates {
  Values& in;
  Read candidates{in, "candidates"};
  Own is_tree{in, "is_tree"};
  Read retrive_index{in, "retrive_index"};
  Read retrive_next_token{in, "retrive_next_token"};
  Read retrive_next_sibling{in, "retrive_next_sibling"};
  Written predicts{in, "predicts"};
  Written accept_index{in, "accept_index"};
  Written accept_token_num{in, "accept_token_num"};
};

struct verify_picks {
  Values& in;
  Candidates tree{in};
  Read target_predict{in, "target_predict"};
};

struct verify_with_coins {
  Values& in;
  Candidates tree{in};
  Read uniform_samples{in, "uniform_samples"};
  Read uniform_samples_for_final_sampling{in, "uniform_samples_for_final_sampling"};
  Read target_probs{in, "target_probs"};
  Constant threshold_single{in, "threshold_single"};
  Constant threshold_acc{in, "threshold_acc"};
  Own inclusive{in, "inclusive"};
  Own subtracts{in, "subtracts"};
  Constant no_proposal{in, "no_proposal"};  // given only if the drafts were drawn from `q`
  Read q{in, "draft_probs"};
  Written rejected_probs{in, "draft_probs"};
};

struct verify_with_seed {
  Values& in;
  Read draft_token_ids{in, "draft_token_ids"};
  Read target_probs{in, "target_probs"};
  Read draft_probs{in, "draft_probs"};
  Read seed{in, "seed"};
  Read offset{in, "offset"};
  Own adds_to_passed{in, "adds_to_passed"};
  Own adds_to_emitted{in, "adds_to_emitted"};
  Made out_tokens{in, "out_tokens"};
  Written out_passed{in, "maybe_output_accepted_token_num"};
  Written out_emitted{in, "maybe_output_emitted_draft_token_num"};
};

// engines/adapters

struct eagle_inputs {
  Values& in;
  Read logits{in, "logits"};
  Read draft_tokens{in, "draft_tokens"};
  Read draft_lens{in, "draft_lens"};
  Read paths{in, "paths"};
  Made tokens{in, "tokens"};
  Made parents{in, "parents"};
  Made first_paths{in, "first_paths"};
  Made cu_rows{in, "cu_rows"};
};

struct eagle_outputs {
  Values& in;
  Own tokens{in, "tokens"};
  Own nodes{in, "nodes"};
  Own num_accepted{in, "num_accepted"};
  Own first_paths{in, "first_paths"};
  Own cu_rows{in, "cu_rows"};
  Own path_length{in, "path_length"};
  Made accepted_tokens{in, "accepted_tokens"};
  Made num_accepted_tokens{in, "num_accepted_tokens"};
  Made accepted_paths{in, "accepted_paths"};
  Made last_accepted_tokens{in, "last_accepted_tokens"};
  Made exclusive_sum_last_accepted_indices{in, "exclusive_sum_last_accepted_indices"};
  Made next_draft_tokens{in, "next_draft_tokens"};
  Made next_draft_lens{in, "next_draft_lens"};
};

struct vllm_inputs {
  Values& in;
  Read target_logits{in, "target_logits"};
  Read draft_sampled{in, "draft_sampled"};
  Read cu_num_logits{in, "cu_num_logits"};
  Read pos{in, "pos"};
  Read idx_mapping{in, "idx_mapping"};
  Read temperature{in, "temperature"};
  Read draft_temperature{in, "draft_temperature"};
  Read seed{in, "seed"};
  Read row_mapping{in, "draft_logits_cache.row_mapping"};
  Own drafts{in, "drafts"};
  Own cache_rows{in, "cache_rows"};
  Made out_tokens{in, "out_tokens"};
  Made out_seeds{in, "out_seeds"};
  Made out_offsets{in, "out_offsets"};
  Made out_draft_rows{in, "out_draft_rows"};
  Made out_temperatures{in, "out_temperatures"};
  Made out_draft_temperatures{in, "out_draft_temperatures"};
};

struct vllm_outputs {
  Values& in;
  Own tokens{in, "tokens"};
  Own num_accepted{in, "num_accepted"};
  Made sampled{in, "sampled"};
  Made num_sampled{in, "num_sampled"};
};

// engines/sglang

struct sglang_parents {
  Values& in;
  Read retrieve_next_token{in, "retrieve_next_token"};
  Read retrieve_next_sibling{in, "retrieve_next_sibling"};
  Made parents{in, "parents"};
};

struct sglang_penalties {
  Values& in;
  Read counts{in, "counts"};
  Read lengths{in, "lens"};
  Read numbers{in, "params"};
  Read stop_tokens{in, "stop_token_ids"};
  Read requests{in, "rows"};
  Read indices{in, "penalty_indices"};
  Made out_history{in, "out_history"};
  Made out_numbers{in, "out_numbers"};
  Made out_stop_tokens{in, "out_stop_tokens"};
};

struct sglang_draft_rows {
  Values& in;
  Made draft_logits{in, "draft_logits"};  // [rows, V] or [B, M, V]
  Read draft_ids{in, "draft_ids"};        // like those, if they are lists
  Own target_ids{in, "target_ids"};
  Read slots{in, "slots"};
  Own penalty_indices{in, "penalty_indices"};
  Own tables{in, "tables"};
  Read draft_tokens{in, "draft_tokens"};
  Written positions{in, "positions"};
};

struct SglangResult {
  Values& in;
  Own tokens{in, "tokens"};
  Own num_accepted{in, "num_accepted"};
  Own num_emitted{in, "num_emitted"};
  Own status{in, "status"};
  Written faults{in, "faults"};
  Made top_ids{in, "top_ids"};
  Made top_logprobs{in, "top_logprobs"};
};

struct sglang_tree_outputs {
  Values& in;
  SglangResult result{in};
  Own nodes{in, "nodes"};
  Own depths{in, "depths"};
  Made predict{in, "predict"};
  Made accept_index{in, "accept_index"};
  Made accept_lens{in, "accept_lens"};
};

struct sglang_block_outputs {
  Values& in;
  SglangResult result{in};
  Read cutoff_verify_lens{in, "cutoff_verify_lens"};
  Made accepted{in, "accepted"};
  Made bonus{in, "bonus"};
  Made trimmed{in, "trimmed"};
};

// engines/vllm

// One step's logits, and the tensors of vLLM's `InputBatch`.
struct VllmBatch {
  Values& in;
  Read logits{in, "logits"};
  Read idx_mapping{in, "idx_mapping"};
  Read logits_indices{in, "logits_indices"};
  Read input_ids{in, "input_ids"};
  Read positions{in, "positions"};
  Read cu_num_logits{in, "cu_num_logits"};
  Read seq_lens{in, "seq_lens"};
  Own prefill_len{in, "prefill_len"};
  Own columns{in, "columns"};    // the most rows that a request has
  Own requests{in, "requests"};  // those of the batch that the launch is for, unless it is for all
  Own copy_rows{
      in, "copy_rows"};  // where each one's rows start, if the logits are a copy of just theirs
};

struct vllm_verify {
  Values& in;
  VllmBatch batch{in};
  Own rule{in, "rule"};
  Settings settings{in};
  Own list_lengths{in, "list_lengths"};
  Own draft_temperature{in, "draft_temperature"};
  Read draft_logits{in, "draft_logits"};
  Own draft_ids{in, "draft_ids"};
  Read row_mapping{in, "row_mapping"};
  Read inverse_row_mapping{in, "inverse_row_mapping"};
  Lessons lessons{in};
  Own teaches{in, "teaches"};
  Own is_described{in, "is_described"};
  Own logprobs_of{in, "logprobs_of"};
  Own top{in, "top"};
  Made sampled{in, "sampled"};
  Made num_sampled{in, "num_sampled"};
  Made num_rejected{in, "num_rejected"};
  Made row_tokens{in, "row_tokens"};
  Made logprob_token_ids{in, "logprob_token_ids"};
  Made logprobs{in, "logprobs"};
  Made selected_token_ranks{in, "selected_token_ranks"};
  Made notes{in, "notes"};
  Written faults{in, "faults"};
};

struct vllm_copy {
  Values& in;
  VllmBatch batch{in};
  Made copy{in, "copy"};
  Made out_slots{in, "out_slots"};
  Made out_sources{in, "out_sources"};
  Made out_row_slots{in, "out_row_slots"};
  Made out_depths{in, "out_depths"};
  Made out_input_ids{in, "out_input_ids"};
  Made out_positions{in, "out_positions"};
};

struct vllm_admit {
  Values& in;
  Own slots{in, "slots"};
  Read output_bin_counts{in, "output_bin_counts"};
  Read prompt_bin_mask{in, "prompt_bin_mask"};
  Own prefill_len{in, "prefill_len"};
  Written history{in, "history"};
  Written counted{in, "counted"};
};

struct vllm_catch_up {
  Values& in;
  Read idx_mapping{in, "idx_mapping"};
  Read all_token_ids{in, "all_token_ids"};
  Read total_len{in, "total_len"};
  Own is_penalised{in, "is_penalised"};
  Own vocabulary_size{in, "vocabulary_size"};
  Written history{in, "history"};
  Written counted{in, "counted"};
};

}  // namespace specdec::fields
