// A table of fields for each export of the library's ops.
//
// Python passes a field by the name of its member, in any order, and one that it leaves out is
// None. A member's type is its role (see ffi/values.h) or another table, and its string is what
// errors call it. The first field is the tensor that decides the device.
#pragma once

#include "ffi/values.h"

namespace specdec::fields {

// Parts that several exports share.

struct Sampling {
  Values& in;
  Read slots{in, "slots"};
  Settings settings{in};
  Own history_size{in, "history_size"};  // of its vocabulary
  Read token_bitmask{in, "token_bitmask"};
};

// A `DraftVocabulary`.
struct Vocabulary {
  Values& in;
  Own draft_columns{in, "draft_vocabulary"};  // for each target id
  Own target_ids{in, "draft_vocabulary"};     // for each column
};

// A `DraftTuner`.
struct Tuning {
  Values& in;
  Made tunings{in, "tuner"};
  Made noted_lists{in, "tuner"};
};

struct Lessons {
  Values& in;
  Tuning tuning{in};
  Own tuner_slots{in, "tuner_slots"};
  Made described{in, "described"};
};

struct Verification {
  Values& in;
  Read target_logits{in, "target_logits"};
  Read cu_rows{in, "cu_rows"};
  Own is_tree{in, "is_tree"};
  Read draft_tokens{in, "draft_tokens"};  // of a chain
  Read tokens{in, "tokens"};              // of a tree
  Read parents{in, "parents"};
  Own ranks{
      in,
      "ranks"};  // with these, siblings may repeat, and the longest path of the lowest rank wins
  Own drafting{in, "drafting"};
  Own has_marks{in, "has_marks"};  // the drafts have been through `restore_drafts`
  Sampling sampling{in};
  Read draft_logits{in, "draft_logits"};
  Read draft_probs{in, "draft_probs"};
  Read draft_ids{in, "draft_probs.ids"};
  Read draft_temperature{in, "draft_temperature"};
  Written drawn{in,
                "draft_probs.drawn"};  // by `restore_drafts`, and here only checked for overlaps
  Vocabulary vocabulary{in};
  Own rule{in, "rule"};
  Constant typical_threshold{in, "typical_threshold"};
  Constant typical_alpha{in, "typical_alpha"};
  Own wants_logprobs{in, "wants_logprobs"};
  Own logprobs_of{in, "logprobs_of"};  // given only for a `Logprobs`, like the next
  Own top{in, "top"};
  Written out_tokens{in, "out.tokens"};
  Written out_num_accepted{in, "out.num_accepted"};
  Written out_status{in, "out.status"};
  Written out_nodes{in, "out.nodes"};
  Written out_logprobs{in, "out.logprobs"};
  Written out_num_emitted{in, "out.num_emitted"};
  Written out_finish{in, "out.finish"};
  Written out_ranks{in, "out.ranks"};
  Written out_top_ids{in, "out.top_ids"};
  Written out_top_logprobs{in, "out.top_logprobs"};
  Written out_entropy{in, "out.entropy"};
  Made notes{in, "notes"};
  Lessons lessons{in};
};

// ops/verify

struct verify {
  Values& in;
  Verification verification{in};
  Own slots_index_only_q{in, "slots_index_only_q"};
  Own settings_are_sglangs{in, "settings_are_sglangs"};
  Own first_request{in, "first_request"};  // if the batch is one rank's share of a larger one
  Own only_checks{in, "only_checks"};
};

struct sample {
  Values& in;
  Read logits{in, "logits"};
  Sampling sampling{in};
  Made out{in, "out"};
};

// FlashInfer's sampling. `indices` gives each draw its row and that row's filters, but not its
// seed.
struct sample_indexed {
  Values& in;
  Read logits{in, "logits"};
  Read indices{in, "indices"};
  Settings settings{in};
  Own seed_is_shared{in, "seed_is_shared"};
  Written out{in, "out"};
};

// ops/draft

struct draw_children {
  Values& in;
  Read draft_logits{in, "draft_logits"};
  Read nodes{in, "nodes"};
  Read slots{in, "slots"};
  Own count{in, "count"};
  Own drafting{in, "drafting"};
  Settings settings{in};
  Made out{in, "out"};
};

// ops/propose

struct propose {
  Values& in;
  Read draft_logits{in, "draft_logits"};
  Read draft_ids{in, "draft_logits.ids"};  // with these, each row is a list
  Read node{in, "node"};
  Vocabulary vocabulary{in};
  Read draft_tokens{in, "draft_tokens"};
  Read parents{in, "parents"};
  Sampling sampling{in};
  Own keep{in, "keep"};
  Own children{in, "children"};
  Own drafting{in, "drafting"};
  Own is_store{in, "is_store"};  // the lists go by slot and node, and not by request and row
  Tuning tuning{in};
  Own offsets_go_by_row{in, "offsets_go_by_row"};
  Own offsets_precede_drafts{in, "offsets_precede_drafts"};  // and are not those of the step
  Own settings_are_sglangs{in, "settings_are_sglangs"};
  Own no_token{in, "no_token"};  // stands for a child that could not be drawn
  Made out_drafts{in, "out_drafts"};
  Written out_ids{in, "out.ids"};
  Written out_probs{in, "out.probs"};
  Written out_drawn{in, "out.drawn"};
};

// ops/head

// A `DraftHead`.
struct Head {
  Values& in;
  Read weight{in, "weight"};
  Read bias{in, "bias"};
  Constant scale{in, "scale"};
  Constant softcap{in, "softcap"};  // 0 for none
  Own size{in, "size"};             // how many of the rows are no padding
  Own width{in, "width"};
  Own statistics{in, "the head's copy"};
  Own fields{in, "the head's copy"};
  Own terms{in, "the head's copy"};
};

struct HeadLists {
  Values& in;
  Own keep{in, "keep"};
  Own first_token{in, "first_token"};
  Made out_ids{in, "out.ids"};
  Made out_logits{in, "out.logits"};
};

// It writes the last two fields of the head, and is never recorded by torch.
struct pack_head {
  Values& in;
  Head head{in};
};

struct apply_head {
  Values& in;
  Read hidden_states{in, "hidden_states"};  // [rows, K]
  Head head{in};
  HeadLists lists{in};
  Made out_findings{in, "out_findings"};  // instead of the lists
  Made scratch{in, "scratch"};
};

struct merge_findings {
  Values& in;
  Own findings{in, "findings"};
  HeadLists lists{in};
};

struct spread_lists {
  Values& in;
  Own lists{in, "lists"};
  Made out{in, "out"};
};

// ops/drawn

struct keep_rows {
  Values& in;
  Read draft_logits{in, "draft_logits"};  // [B, M, V]
  Read nodes{in, "node"};
  Read slots{in, "slots"};
  Read temperature{in, "temperature"};
  Own drafting{in, "drafting"};
  Own is_store{in, "is_store"};
  Made drafts{in, "drafts"};  // [B, M, children], which are read too
  Written out_log_weights{in, "out.log_weights"};
  Written out_drawn{in, "out.drawn"};
};

struct restore_drafts {
  Values& in;
  Read target_logits{in, "target_logits"};
  Read cu_rows{in, "cu_rows"};
  Read slots{in, "slots"};
  Own is_tree{in, "is_tree"};
  Read draft_tokens{in, "draft_tokens"};
  Read tokens{in, "tokens"};
  Read parents{in, "parents"};
  Own drafting{in, "drafting"};
  Read draft_ids{in, "draft_probs.ids"};  // This or the next gives the shape of q.
  Read log_weights{in, "draft_probs.log_weights"};
  Written drawn{in, "draft_probs.drawn"};
  Made marked{in, "marked"};  // like the drafts
};

// ops/softmax

struct softmax {
  Values& in;
  Read logits{in, "logits"};
  Read temperature{in, "temperature"};
  Written out{in, "out"};
};

// ops/history

struct start_history {
  Values& in;
  Own counts{in, "counts"};
  Own slot{in, "slot"};
  Own output_length{in, "output_length"};
  Written history{in, "the history"};
};

struct extend_history {
  Values& in;
  Read tokens{in, "tokens"};
  Read slots{in, "slots"};
  Own vocabulary_size{in, "vocabulary_size"};
  Written history{in, "the history"};
  Made status{in, "status"};
};

// ops/tree_utils

struct ancestry {
  Values& in;
  Read parents{in, "parents"};
  Read start{in, "start"};
  Own requests{in, "requests"};
  Made positions{in, "positions"};
  Made mask{in, "mask"};
  Made packed_mask{in, "packed_mask"};
};

struct compaction {
  Values& in;
  Read nodes{in, "nodes"};
  Read cu_rows{in, "cu_rows"};
  Read start{in, "start"};
  Made source{in, "source"};
  Made destination{in, "destination"};
  Made last_row{in, "last_row"};
};

struct extract {
  Values& in;
  Read new_draft_tokens{in, "new_draft_tokens"};
  Read tokens_gather_idx{in, "tokens_gather_idx"};
  Read top_k_list{in, "top_k_list"};
  Read draft_tokens_indices_cumsum{in, "draft_tokens_indices_cumsum"};
  Read cur_draft_idx{in, "cur_draft_idx"};
  Written draft_tokens_buffer{in, "draft_tokens_buffer"};
  Made status{in, "status"};
};

// ops/shards

struct pack_bests {
  Values& in;
  Read logits{in, "target_logits"};  // [B, N, V]
  Own maxima{in, "maxima"};
  Own places{in, "places"};
  Made bests{in, "bests"};
};

// The logits give only the shape and the dtype.
struct verify_greedy {
  Values& in;
  Verification verification{in};
  Own bests{in, "bests"};
  Own shard_width{in, "shard_width"};
  Made scratch{in, "scratch"};
};

struct ragged_shares {
  Values& in;
  Read cu_rows{in, "cu_rows"};
  Own packed_rows{in, "packed_rows"};
  Own nodes{in, "nodes"};
  Own share{in, "share"};
  Own ranks{in, "ranks"};
  Made sources{in, "sources"};
  Made starts{in, "starts"};
};

}  // namespace specdec::fields
