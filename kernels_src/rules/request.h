// What the rules know about a batch, and about one request in it.
#pragma once

#include "core/views.h"
#include "rules/filters/bounds.h"
#include "rules/settings.h"
#include "rules/walk.h"

namespace specdec {

// The rows of a batch, and the rule that judges its drafts.
struct Batch {
  Rows target;
  Rows draft;       // null unless q is dense
  int token_limit;  // ids from here up are in neither vocabulary
  Drafting drafting;
  Rule rule;
  Convention convention;
  bool seed_is_shared;  // so each request mixes its own number into it
  bool wants_logprobs;
  uint32_t first_request;  // the number of request 0, if this is a share of a larger batch
  Rows allowed;            // token bitmasks, laid out like `target`
  DraftVocabularyMap vocabulary_map;
  float typical_threshold, typical_alpha;
  Ids ranks;  // under Rule::kLongest, the end node of the lowest rank wins a tie

  // On a GPU, a call with `Logprobs` may note the statistics of each row's stripes here, by request
  // and node, so that its second launch needs to read few of those.
  Output<float> notes;
  bool notes_are_raw;

  // A sparse q has a list of ids for each slot and node, and a probability for each id.
  IdLists listed_ids;
  Rows listed_probs;

  SPECDEC_ANYWHERE bool has_lists() const { return listed_ids.entries.data; }
  SPECDEC_ANYWHERE bool has_q() const { return draft.first.data || has_lists(); }

  // That of the target's or of q's. A list's ids may lie beyond both.
  SPECDEC_ANYWHERE int longest_row() const { return has_lists() ? target.first.size : token_limit; }

  SPECDEC_INLINE TokenLists list_at(int64_t slot, int node) const {
    return {listed_ids.at(slot, node), listed_probs.first.size};
  }
};

// Where a request's inputs are.
struct Span {
  int64_t first_row;
  int64_t slot;
  int rows;  // 0 if `cu_rows` or `slots` makes no sense here
};

struct Request {
  int64_t index;
  Span span;
  uint64_t key, offset;
  float scale;        // 0 for a greedy request
  float draft_scale;  // 0 unless the drafts were sampled and q is to be used
  Filters filters;
  int budget;  // of tokens to emit
  int status;

  Request() = default;

  SPECDEC_INLINE Request(const Batch& batch, int64_t request, Span rows,
                         const SettingValues& values)
      : index(request),
        span(rows),
        key(values.integer[kSeed]),
        offset(values.integer[kOffset]),
        scale(scale_of(values.real[kTemperature])),
        budget(int(lesser<int64_t>(values.integer[kBudget], kMaxNodes + 1))),
        status((rows.rows == 0 ? kBadLayout : 0) | (values.are_valid ? 0 : kBadSetting)) {
    if (batch.seed_is_shared) key = key_for_row(key, batch.first_request + index);
    const int64_t top_k = values.integer[kTopK];
    filters = {top_k > 0 && top_k < batch.target.first.size ? int(top_k) : 0, values.real[kTopP],
               values.real[kMinP], batch.convention};
    draft_scale = 0.f;
    if (batch.has_lists() && scale > 0.f) draft_scale = 1.f;
    if (batch.draft.first.data && scale > 0.f) {
      draft_scale =
          batch.draft.first.holds_probabilities ? 1.f : scale_of(values.real[kDraftTemperature]);
    }
    if (values.integer[kDraftInvariant]) draft_scale = 0.f;
  }
};

}  // namespace specdec
