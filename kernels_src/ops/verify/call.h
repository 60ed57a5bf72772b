// The arguments that all verifications share.
#pragma once

#include <utility>
#include <vector>

#include "abi/ops.h"
#include "ffi/tokens.h"
#include "ffi/tuner.h"
#include "ops/verify/args.h"

namespace specdec {

// Checks the fields of a call, and reads them into `args`.
class Call {
 public:
  explicit Call(const Values& values) : logits(values.main()), values_(values) {}

  const Argument& logits;
  VerifyArgs args{};
  uint32_t settings_by_slot = ~0u;  // a bit for each SettingName that `slots` indexes, if given

  // Reads all of a chain or a tree, up to the launch.
  void read_verification(const fields::Verification& f) {
    const bool is_tree = f.is_tree.as<bool>();
    if (is_tree) {
      read_tokens_with_root(f.tokens, args);
      args.parents = f.parents.ids_for_each(args.requests, args.nodes);
      if (f.ranks.is_given()) args.ranks = f.ranks.ids_for_each(args.requests, args.nodes);
    } else {
      read_chain_tokens(f.draft_tokens, args);
    }
    args.drafting = is_tree ? f.drafting.as<Drafting>() : Drafting::kWithReplacement;
    args.has_marks = f.has_marks.as<bool>();
    can_stop_ = true;
    read_target(f.cu_rows);
    read_sampling(f.sampling);
    expect_whole_history(f.sampling);
    read_draft(f, is_tree ? args.nodes : args.nodes - 1);
    read_rule(f);
    read_result(f);
    read_tuner(f.lessons);
  }

  void read_target(const Argument& cu_rows) {
    const Row first = logits.row();
    if (cu_rows.is_given()) {
      if (logits.rank() != 2) logits.bad_shape("[rows, V] when cu_rows is given");
      cu_rows.expect_shape({args.requests + 1});
      args.cu_rows = cu_rows.ids();
      args.packed_rows = logits.size(0);
    } else {
      logits.expect_shape({args.requests, args.nodes, first.size});
    }
    set_target(first);
  }

  void set_target(const Row& first) {
    args.target = like_target(logits, first);
    args.token_limit = first.size;
  }

  // Each request's one row is the one that its slot names.
  void set_target_by_slot() {
    args.target_by_slot = true;
    args.target.row_stride = std::exchange(args.target.request_stride, 0);
    slot_count_ = logits.size(0);
  }

  void read_sampling(const fields::Sampling& f) {
    read_slots(f.slots);
    read_settings(f.settings);
    read_bitmask(f.token_bitmask);
  }

  // A history could not count the tokens past its own vocabulary. Only drafts may do without.
  void expect_whole_history(const fields::Sampling& f) const {
    const int own = f.history_size.as<int>(), size = args.target.first.size;
    if (!is_penalised_ || !f.history_size.is_given() || own >= size) return;
    f.settings[kHistory].bad_value(
        "has a vocabulary_size of " + std::to_string(own) + ", but " + logits.name() + " has " +
        std::to_string(size) + " tokens. Make it that large, or slice the padding off the logits.");
  }

  void read_slots(const Argument& slots) {
    if (!slots.is_given()) return;
    slots.expect_shape({args.requests});
    args.slots = slots.ids();
    has_slots_ = true;
  }

  // For a layout that finds each request's slot in a way of its own.
  void set_slot_count(int64_t count) { has_slots_ = true, slot_count_ = count; }

  void read_settings(const Settings& given) {
    if (!has_slots_) slot_count_ = args.requests;
    args.seed_is_shared = true;
    for (int name = 0; name < kSamplingFields; ++name) {
      const SettingRow row = setting_row(name);
      const bool is_read =
          row.kind != SettingKind::kOther && (can_stop_ || row.needs != Needs::kStopping);
      turn_off(SettingName(name));
      if (is_read && read_setting(SettingName(name), given[name])) use(SettingName(name), given);
    }
    args.settings[kDraftTemperature] = args.settings[kTemperature];
    args.convention = given[kConvention].as<Convention>();
    if (can_stop_ && given[kStopTokens].is_given()) {
      const TokenLists stops = read_lists(given[kStopTokens], kMaxStopTokens);
      args.stop_tokens = stops.ids, args.stop_count = stops.count;
      cuts_ = true;
    }
    if (given[kHistory].is_given()) args.edit_tables.history = read_history(given[kHistory]);
    if (given[kBiasIds].is_given() || given[kBiasValues].is_given())
      read_biases(given[kBiasIds], given[kBiasValues]);
  }

  // Reads a setting that is a number, and returns whether the call uses it.
  bool read_setting(SettingName name, const Argument& argument) {
    if (!argument.is_given()) return false;
    const SettingRow row = setting_row(name);
    const uint64_t off = turn_off(name);
    Setting& setting = args.settings[name] = argument.numbers(row);
    if (argument.is_tensor() && argument.rank() > 0) index_setting(name, argument, setting);
    return argument.is_tensor() || setting.constant != off;
  }

  // `rows` is how many rows of q a request has.
  void read_draft(const fields::Verification& f, int rows) {
    const Argument &as_logits = f.draft_logits, &as_probs = f.draft_probs, &ids = f.draft_ids,
                   &temperature = f.draft_temperature, &places = f.vocabulary.draft_columns,
                   &target_ids = f.vocabulary.target_ids;
    const Argument& draft = as_probs.is_given() ? as_probs : as_logits;
    if (as_logits.is_given() && as_probs.is_given()) {
      as_probs.bad_value("and draft_logits exclude each other");
    }
    if (temperature.is_given()) {
      if (!as_logits.is_given()) temperature.bad_value("applies only to draft_logits");
      read_setting(kDraftTemperature, temperature);
    }
    if (!draft.is_given() && !ids.is_given()) {
      if (places.is_given()) places.bad_value("applies only to draft_logits or draft_probs");
      return;
    }
    if (ids.is_given()) {
      if (places.is_given())
        places.bad_value("does not apply to a SparseProbs, whose ids are the target's");
      return read_sparse_q(ids, as_probs, rows);
    }
    Row first = draft.row();
    first.holds_probabilities = as_probs.is_given();
    draft.expect_shape(
        {slots_of(draft), rows, places.is_given() ? target_ids.size(0) : first.size});
    args.draft = {first, draft.stride(0), draft.stride(1)};
    const int size = args.target.first.size;
    if (!places.is_given()) {
      args.token_limit = greater(size, first.size);
    } else if (places.size(0) <= size) {
      args.vocabulary_map = {reinterpret_cast<const int32_t*>(places.data()), int(places.size(0))};
    } else {
      places.bad_value("maps to id " + std::to_string(places.size(0) - 1) +
                       ", but the target has " + std::to_string(size) + " tokens");
    }
  }

  void read_sparse_q(const Argument& ids, const Argument& probs, int rows) {
    const int64_t length = probs.size(-1);
    if (length < 1 || length > kLongestList)
      probs.bad_shape("[..., M] with M from 1 to " + std::to_string(kLongestList));
    probs.expect_shape({slots_of(probs), rows, length});
    ids.expect_shape({probs.size(0), rows, length});
    args.token_limit = kMaxVocabulary;  // The drafter's rows may have been wider.
    args.listed_ids = {ids.ids(), ids.stride(1)};
    args.listed_probs = {probs.row(), probs.stride(0), probs.stride(1)};
  }

  void read_result(const fields::Verification& f) {
    const int64_t requests = args.requests;
    const bool describes = f.logprobs_of.is_given();
    if (describes) args.logprobs = {true, f.logprobs_of.as<LogprobsOf>(), f.top.as<int>()};
    args.out_tokens = f.out_tokens.output<int32_t>({requests, args.nodes});
    args.out_accepted = f.out_num_accepted.output<int32_t>({requests});
    args.out_status = f.out_status.output<int32_t>({requests});
    read_optional(describes ? args.logprobs.logprobs : args.out_logprobs, f.out_logprobs,
                  f.wants_logprobs.as<bool>(), {requests, args.nodes});
    args.wants_logprobs = args.out_logprobs.data;
    read_optional(args.out_emitted, f.out_num_emitted, cuts_, {requests});
    read_optional(args.out_finish, f.out_finish, cuts_, {requests});
    if (args.parents.data) args.out_nodes = f.out_nodes.output<int32_t>({requests, args.nodes});
    if (describes) read_description(f);
  }

  // The notes are scratch memory, which specdec_jit gives a call with `Logprobs` on a GPU.
  void read_notes(const Argument& notes, VerifyArgs& into) const {
    if (!notes.is_given()) return;
    const int64_t step = kNoteBytes * stripe_count(logits.size(-1)), stride = into.nodes * step;
    char* data = notes.output<float>({(into.requests * stride + kNoteBytes) / 4}).data;
    into.notes = {data + -reinterpret_cast<uintptr_t>(data) % kNoteBytes, stride, step};
    into.notes_are_raw = into.logprobs.of == LogprobsOf::kRaw;
  }

  void read_tuner(const fields::Lessons& f) {
    args.tuner = tuner_in(f.tuning);
    if (!args.tuner.tunings || args.nodes == 1) return;
    if (args.tuner.nodes < args.nodes - 1) {
      f.tuning.tunings.bad_value("has " + std::to_string(args.tuner.nodes) +
                                 " nodes, but there are " + std::to_string(args.nodes - 1) +
                                 " drafts");
    }
    args.tuner_slots = f.tuner_slots.ids_or_null();
    args.described = f.described.pointer<DescribedRow>();
  }

  void read_rule(const fields::Verification& f) {
    args.rule = args.ranks.data ? Rule::kLongest : f.rule.as<Rule>();
    if (!f.typical_threshold.is_given() && !f.typical_alpha.is_given() &&
        args.rule != Rule::kTypical)
      return;
    args.typical_threshold = f.typical_threshold.fraction();
    args.typical_alpha = f.typical_alpha.fraction();
  }

  void verify() { launch_with(args); }

  // `own` is `args`, or an op's extension of them.
  template <class Args>
  void launch_with(Args& own) {
    own.slot_count = slot_count_.value_or(INT64_MAX);
    own.releases_early = values_.releases_early();
    if (const auto checked = checked_launch()) run(own, *checked);
  }

  // Makes the checks that need all the arguments. An empty batch has no launch.
  std::optional<Launch> checked_launch() const {
    if (args.requests > kMaxRequests) logits.bad_value(too_many_rows());
    if (args.requests == 0) return {};
    if (slot_count_ == 0)
      logits.bad_value("has requests, but the tensors that slots indexes are empty");
    return values_.launch();
  }

  // How long the tensors with an entry per request must be. With slots, the first one decides.
  int64_t slots_of(const Argument& tensor) {
    if (!slot_count_) slot_count_ = tensor.size(0);
    return *slot_count_;
  }

 private:
  // Notes what the call needs for a number that is not off.
  void use(SettingName name, const Settings& given) {
    const SettingRow row = setting_row(name);
    args.has_filters |= row.needs == Needs::kFilters;
    cuts_ |= row.needs == Needs::kStopping;
    if (name == kMinTokens) {
      // It does nothing without stop tokens to ban.
      if (given[kStopTokens].is_given())
        args.edit_tables.stops = read_lists(given[kStopTokens], kMaxStopTokens);
      args.has_edits |= args.edit_tables.stops.count > 0;
    } else if (row.needs == Needs::kHistory) {
      if (!given[kHistory].is_given())
        given[kHistory].bad_value(std::string("is needed for ") + row.name);
      args.has_edits = is_penalised_ = true;
    } else {
      args.has_edits |= row.needs == Needs::kEdits;
    }
  }

  // Completes a setting that has an entry for each request or slot.
  void index_setting(SettingName name, const Argument& argument, Setting& setting) {
    setting.by_slot = has_slots_ && settings_by_slot >> name & 1;
    const int64_t count = setting.by_slot ? slots_of(argument) : args.requests;
    if (!argument.has_shape({count}) && !argument.has_shape({count, 1})) {
      argument.bad_shape("[" + std::to_string(count) + "], one value per " +
                         (setting.by_slot ? "slot" : "request"));
    }
    setting.stride = argument.stride(0);
    if (name == kSeed) args.seed_is_shared = false;
  }

  // Returns the constant that it then has.
  uint64_t turn_off(SettingName name) {
    const SettingRow row = setting_row(name);
    const uint64_t off = row.is_real() ? bit_cast<uint64_t>(double(row.off)) : row.off;
    args.settings[name] = {nullptr, 0, off, true};
    return off;
  }

  History read_history(const Argument& history) {
    if (history.size(0) != slots_of(history)) {
      history.bad_value("must have " + std::to_string(*slot_count_) + " slots, one per " +
                        (has_slots_ ? "entry of the settings" : "request") + ", got " +
                        std::to_string(history.size(0)));
    }
    return history.history();
  }

  void read_biases(const Argument& ids, const Argument& values) {
    if (!ids.is_given()) ids.bad_value("is needed for bias_values");
    if (!values.is_given()) values.bad_value("is needed for bias_ids");
    args.edit_tables.biased = read_lists(ids, kMaxBiases);
    args.has_edits |= args.edit_tables.biased.count > 0;
    const auto shape = values.shape(), needed = ids.shape();
    if (!std::equal(shape.begin(), shape.end(), needed.begin(), needed.end()))
      values.bad_shape(shape_text(needed) + ", like bias_ids");
    const Setting reals = values.reals();
    args.edit_tables.biases = {reals.data, values.rank() == 1 ? 0 : values.stride(0),
                               values.stride(-1), reals.wide};
  }

  // One list for all requests, or one for each request or slot.
  TokenLists read_lists(const Argument& lists, int longest) {
    if (lists.rank() != 1 && (lists.rank() != 2 || lists.size(0) != slots_of(lists))) {
      lists.bad_shape("[S] or [" + std::to_string(slot_count_.value_or(args.requests)) + ", S]");
    }
    if (lists.size(-1) > longest) {
      lists.bad_value("has more than " + std::to_string(longest) + " ids for a request");
    }
    Ids ids = lists.ids();
    if (lists.rank() == 1) ids.stride = 0;
    return {ids, int(lists.size(-1))};
  }

  // The strides of a tensor that has a row for each of the target's.
  Rows like_target(const Argument& tensor, const Row& first) const {
    if (args.cu_rows.data) return {first, 0, tensor.stride(0)};
    return {first, tensor.stride(0), tensor.rank() == 3 ? tensor.stride(1) : 0};
  }

  void read_bitmask(const Argument& mask) {
    if (!mask.is_given()) return;
    if (!mask.has_dtype(kDLInt, 32)) mask.bad_type("int32");
    const auto shape = logits.shape();
    std::vector<int64_t> needed(shape.begin(), shape.end());
    needed.back() = (args.target.first.size + 31) / 32;
    if (mask.rank() != logits.rank() || mask.size(-1) < needed.back() ||
        !std::equal(needed.begin(), needed.end() - 1, mask.shape().begin())) {
      mask.bad_shape(shape_text(needed) + ", a bit for each of the target's logits");
    }
    if (needed.back() > 1 && mask.stride(-1) != 4)
      mask.bad_value("must be contiguous in its last dimension");
    args.allowed = like_target(mask, {mask.data()});
  }

  void read_description(const fields::Verification& f) {
    LogprobArgs& out = args.logprobs;
    if (args.requests * args.nodes > kMaxRequests) logits.bad_value(too_many_rows());
    const Output<int32_t> ranks = f.out_ranks.output<int32_t>({args.requests, args.nodes});
    const ListOutput<int32_t> ids = lists_in<int32_t>(f.out_top_ids);
    out.ranks = {{ranks.data, ranks.stride}, ranks.step};
    out.top_ids = {{ids.data, ids.stride, ids.entry_step}, ids.step};
    out.top_logprobs = lists_in<float>(f.out_top_logprobs);
    read_optional(out.entropy, f.out_entropy, false, {args.requests, args.nodes});
    read_notes(f.notes, args);
  }

  template <class T>
  ListOutput<T> lists_in(const Argument& out) const {
    if (args.logprobs.top == 0 && !out.is_given()) return {};
    const Output<T> checked = out.output<T>({args.requests, args.nodes, args.logprobs.top});
    return {checked.data, checked.stride, out.stride(1), out.stride(2)};
  }

  template <class T>
  static void read_optional(Output<T>& output, const Argument& out, bool needed,
                            std::initializer_list<int64_t> shape) {
    if (needed || out.is_given()) output = out.output<T>(shape);
  }

  const Values& values_;
  std::optional<int64_t> slot_count_;
  bool has_slots_ = false;
  bool can_stop_ = false;  // an op that emits one token ignores the settings that end a run
  bool cuts_ = false;
  bool is_penalised_ = false;
};

}  // namespace specdec
