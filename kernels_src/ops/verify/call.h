// The arguments that all verifications share.
#pragma once

#include <utility>
#include <vector>

#include "ffi/arguments.h"
#include "ops/verify/args.h"
#include "rules/draft_list.h"

namespace specdec {

// Reads the values of a call into `args`.
class Call : public Arguments {
 public:
  using Arguments::Arguments;

  const Argument& logits = main;  // the target's
  VerifyArgs args{};
  uint32_t settings_by_slot = ~0u;  // a bit for each SettingName that `slots` indexes, if given

  void read_chain() {
    read_chain_tokens(next("draft_tokens"), args);
    args.drafting = Drafting::kWithReplacement;
    read_verification(args.nodes - 1);
  }

  void read_tree() {
    const Argument tokens = next("tokens"), parents = next("parents");
    read_tokens_with_root(tokens, args);
    args.parents = parents.ids_for_each(args.requests, args.nodes);
    if (const Argument ranks = next("ranks"); ranks.is_given())
      args.ranks = ranks.ids_for_each(args.requests, args.nodes);
    args.drafting = Drafting(next_as<int>());
    read_verification(args.nodes);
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

  void read_sampling() { read_sampling(next("slots")); }

  void read_sampling(const Argument& slots) {
    if (slots.is_given()) {
      slots.expect_shape({args.requests});
      args.slots = slots.ids();
      has_slots_ = true;
    } else {
      slot_count_ = args.requests;
    }
    read_settings();
    read_bitmask(next("token_bitmask"));
  }

  // For a layout that finds each request's slot in a way of its own.
  void read_settings_of_slots(int64_t count) {
    has_slots_ = true, slot_count_ = count;
    read_settings();
  }

  // Reads a setting that is a number, and returns whether the call uses it.
  bool read_setting(SettingName name, const Argument& argument) {
    const SettingRow row = setting_row(name);
    const uint64_t off = turn_off(name);
    if (!argument.is_given()) return false;
    Setting& setting = args.settings[name] = argument.numbers(row);
    if (argument.is_tensor() && argument.rank() > 0) index_setting(name, argument, setting);
    return argument.is_tensor() || setting.constant != off;
  }

  // Only a call that has any of these passes them. `rows` is how many rows of q a request has.
  void read_draft(int rows) {
    const Argument as_logits = next("draft_logits"), as_probs = next("draft_probs"),
                   ids = next("draft_probs.ids"), temperature = next("draft_temperature"),
                   places = next("draft_vocabulary");
    const Argument target_ids = next("draft_vocabulary");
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
    if (length < 1 || length > DraftList::kLongest)
      probs.bad_shape("[..., M] with M from 1 to " + std::to_string(DraftList::kLongest));
    probs.expect_shape({slots_of(probs), rows, length});
    ids.expect_shape({probs.size(0), rows, length});
    args.listed_ids = {ids.ids(), ids.stride(1)};
    args.listed_probs = {probs.row(), probs.stride(0), probs.stride(1)};
  }

  void read_result() {
    const int64_t requests = args.requests;
    // 0 and 1 are the flag. From 2 on this is a `LogprobsOf`, and the length of the lists follows.
    const int asked = next_as<int>();
    const bool describes = asked >= 2;
    if (describes) args.logprobs = {true, LogprobsOf(asked - 2), next_as<int>()};
    args.out_tokens = next_output<int32_t>("out.tokens", {requests, args.nodes});
    args.out_accepted = next_output<int32_t>("out.num_accepted", {requests});
    args.out_status = next_output<int32_t>("out.status", {requests});
    read_optional(describes ? args.logprobs.logprobs : args.out_logprobs, "out.logprobs", asked,
                  {requests, args.nodes});
    args.wants_logprobs = args.out_logprobs.data;
    read_optional(args.out_emitted, "out.num_emitted", cuts_, {requests});
    read_optional(args.out_finish, "out.finish", cuts_, {requests});
    const Argument nodes = next_written("out.nodes");
    if (args.parents.data) args.out_nodes = nodes.output<int32_t>({requests, args.nodes});
    if (describes) read_description();
  }

  // Scratch memory, which specdec_jit gives a call with `Logprobs` on a GPU.
  void read_notes(VerifyArgs& into) {
    const Argument notes = next_written("the notes");
    if (!notes.is_given()) return;
    constexpr int kNoteBytes = 16;
    const int64_t step = kNoteBytes * stripe_count(logits.size(-1)), stride = into.nodes * step;
    char* data = notes.output<float>({(into.requests * stride + kNoteBytes) / 4}).data;
    into.notes = {data + -reinterpret_cast<uintptr_t>(data) % kNoteBytes, stride, step};
    into.notes_are_raw = into.logprobs.of == LogprobsOf::kRaw;
  }

  void read_rule() {
    args.rule = Rule(next_as<int>());
    if (args.ranks.data) args.rule = Rule::kLongest;
    const Argument threshold = next("typical_threshold"), alpha = next("typical_alpha");
    args.typical_threshold = threshold.fraction(), args.typical_alpha = alpha.fraction();
  }

  void verify() { launch_with(args); }

  // `own` is `args`, or an op's extension of them.
  template <class Args>
  void launch_with(Args& own) {
    own.slot_count = slot_count_.value_or(INT64_MAX);
    own.releases_early = releases_early();
    if (const auto checked = checked_launch()) run(own, *checked);
  }

  // Makes the checks that need all the arguments. An empty batch has no launch.
  std::optional<Launch> checked_launch() const {
    if (args.requests > kMaxRequests) logits.bad_value(too_many_rows());
    if (args.requests == 0) return {};
    if (slot_count_ == 0)
      logits.bad_value("has requests, but the tensors that slots indexes are empty");
    return launch();
  }

  // How long the tensors with an entry per request must be. With slots, the first one decides.
  int64_t slots_of(const Argument& tensor) {
    if (!slot_count_) slot_count_ = tensor.size(0);
    return *slot_count_;
  }

 private:
  static constexpr int kMaxStopTokens = 1024, kMaxBiases = 4096;

  // All that chains and trees have in common, up to the launch.
  void read_verification(int draft_rows) {
    can_stop_ = true;
    read_target(next("cu_rows"));
    read_sampling();
    if (next_as<bool>()) read_draft(draft_rows);
    read_rule();
    read_result();
  }

  // The fields of `Sampling`, which come in an array or else one by one, and then the seed that was
  // drawn if it has none.
  void read_settings() {
    args.seed_is_shared = true;
    read_group([&](bool is_whole) {
      std::optional<Argument> stops;
      for (int name = 0; name < kKeywordFields; ++name) {
        const Argument field = next(setting_row(name).name);
        if (name == kStopTokens) stops = field;
        read_keyword_field(SettingName(name), field);
      }
      for (int name = kKeywordFields; name < kSamplingFields; ++name) turn_off(SettingName(name));
      if (is_whole) read_edits(*stops);
    });
    if (const Argument drawn = next("seed"); drawn.is_given()) read_setting(kSeed, drawn);
    args.settings[kDraftTemperature] = args.settings[kTemperature];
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

  void read_keyword_field(SettingName name, const Argument& field) {
    const SettingRow row = setting_row(name);
    turn_off(name);
    if (!field.is_given() || (row.needs == Needs::kStopping && !can_stop_)) return;
    if (row.kind == SettingKind::kConvention) {
      args.convention = Convention(field.integer());
    } else if (row.kind == SettingKind::kTokenList) {
      const TokenLists stops = read_lists(field, kMaxStopTokens);
      args.stop_tokens = stops.ids, args.stop_count = stops.count;
      cuts_ = true;
    } else if (read_setting(name, field)) {
      args.has_filters |= row.needs == Needs::kFilters;
      cuts_ |= row.needs == Needs::kStopping;
    }
  }

  void read_edits(const Argument& stops) {
    const auto field = [&](SettingName name) { return next(setting_row(name).name); };
    EditTables& tables = args.edit_tables;
    if (read_setting(kMinTokens, field(kMinTokens)) && stops.is_given())
      tables.stops = read_lists(stops, kMaxStopTokens);
    const char* penalty = nullptr;
    for (SettingName name : {kRepetitionPenalty, kPresencePenalty, kFrequencyPenalty}) {
      if (read_setting(name, field(name))) penalty = setting_row(name).name;
    }
    const Argument history = field(kHistory), ids = field(kBiasIds), values = field(kBiasValues);
    if (penalty && !history.is_given()) history.bad_value(std::string("is needed for ") + penalty);
    if (history.is_given()) tables.history = read_history(history);
    if (ids.is_given() || values.is_given()) read_biases(ids, values);
    args.has_edits = penalty || tables.stops.count > 0 || tables.biased.count > 0;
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

  void read_description() {
    LogprobArgs& out = args.logprobs;
    if (args.requests * args.nodes > kMaxRequests) logits.bad_value(too_many_rows());
    const Output<int32_t> ranks = next_output<int32_t>("out.ranks", {args.requests, args.nodes});
    const ListOutput<int32_t> ids = next_lists<int32_t>("out.top_ids");
    out.ranks = {{ranks.data, ranks.stride}, ranks.step};
    out.top_ids = {{ids.data, ids.stride, ids.entry_step}, ids.step};
    out.top_logprobs = next_lists<float>("out.top_logprobs");
    read_optional(out.entropy, "out.entropy", false, {args.requests, args.nodes});
    read_notes(args);
  }

  template <class T>
  ListOutput<T> next_lists(const char* name) {
    const Argument out = next_written(name);
    if (args.logprobs.top == 0 && !out.is_given()) return {};
    const Output<T> checked = out.output<T>({args.requests, args.nodes, args.logprobs.top});
    return {checked.data, checked.stride, out.stride(1), out.stride(2)};
  }

  template <class T>
  void read_optional(Output<T>& output, const char* name, bool needed,
                     std::initializer_list<int64_t> shape) {
    const Argument out = next_written(name);
    if (!needed && !out.is_given()) return;
    output = out.output<T>(shape);
  }

  std::optional<int64_t> slot_count_;
  bool has_slots_ = false;
  bool can_stop_ = false;  // an op that emits one token ignores the settings that end a run
  bool cuts_ = false;
};

}  // namespace specdec
