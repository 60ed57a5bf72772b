// The per-request settings. One table says how each is parsed, which values it may take, and which
// kernel a call needs once it uses that setting.
//
// To add a setting, add a row here and a field to specdec_jit.Sampling, in the same position. The
// rules then find its value in `SettingValues`. The rows after the keywords depend on each other,
// so `read_edits` in ops/verify/call.h reads them by name.
#pragma once

#include "core/row.h"

namespace specdec {

// Whose order of edits and filters, and handling of ties, a call follows. Mirrored by
// specdec_jit/_sampling.py.
enum class Convention : uint8_t { kTransformers, kVllm, kSglang };

enum class SettingKind : uint8_t {
  kMagnitude,   // a finite real number, at least 0
  kFraction,    // a real number from 0 to 1
  kPenalty,     // a finite real number
  kDivisor,     // a finite real number, above 0
  kInteger,     // any integer
  kCount,       // an integer, at least 0
  kTokenList,   // ids padded with -1, for all requests or for each
  kConvention,  // one choice for the whole call
  kHistory,     // the table of a TokenHistory
  kBiasIds,     // ids padded with -1, for all requests or for each
  kBiases,      // a real number for each of those
};

// What a call needs once it uses a setting: a kernel with filters or with edits, or the outputs
// that report stops.
enum class Needs : uint8_t { kNothing, kFilters, kEdits, kStopping };

// clang-format off
#define SPECDEC_SETTINGS(ROW)                                                       \
  /*  constant            name                  kind         when off   needs    */ \
  ROW(kTemperature,       "temperature",        kMagnitude,  1,         kNothing)   \
  ROW(kTopK,              "top_k",              kInteger,    0,         kFilters)   \
  ROW(kTopP,              "top_p",              kFraction,   1,         kFilters)   \
  ROW(kMinP,              "min_p",              kFraction,   0,         kFilters)   \
  ROW(kSeed,              "seed",               kInteger,    0,         kNothing)   \
  ROW(kOffset,            "offset",             kInteger,    0,         kNothing)   \
  ROW(kStopTokens,        "stop_tokens",        kTokenList,  0,         kStopping)  \
  ROW(kBudget,            "max_tokens",         kCount,      INT64_MAX, kStopping)  \
  ROW(kConvention,        "convention",         kConvention, 0,         kNothing)   \
  ROW(kMinTokens,         "min_tokens",         kInteger,    0,         kEdits)     \
  ROW(kRepetitionPenalty, "repetition_penalty", kDivisor,    1,         kEdits)     \
  ROW(kPresencePenalty,   "presence_penalty",   kPenalty,    0,         kEdits)     \
  ROW(kFrequencyPenalty,  "frequency_penalty",  kPenalty,    0,         kEdits)     \
  ROW(kHistory,           "history",            kHistory,    0,         kNothing)   \
  ROW(kBiasIds,           "bias_ids",           kBiasIds,    0,         kEdits)     \
  ROW(kBiasValues,        "bias_values",        kBiases,     0,         kNothing)
// clang-format on

// The drafter's temperature is read like a setting, but it is not a field of `Sampling`.
#define SPECDEC_CONSTANT(constant, ...) constant,
enum SettingName { SPECDEC_SETTINGS(SPECDEC_CONSTANT) kDraftTemperature, kSettingCount };
#undef SPECDEC_CONSTANT

// The first fields of `Sampling` are also keywords.
constexpr int kKeywordFields = kMinTokens, kSamplingFields = kDraftTemperature;

struct SettingRow {
  const char* name;
  SettingKind kind;
  int64_t off;
  Needs needs;

  SPECDEC_ANYWHERE constexpr bool is_real() const {
    return kind == SettingKind::kMagnitude || kind == SettingKind::kFraction ||
           kind == SettingKind::kPenalty || kind == SettingKind::kDivisor;
  }

  SPECDEC_ANYWHERE constexpr bool is_integer() const {
    return kind == SettingKind::kInteger || kind == SettingKind::kCount;
  }

  // The host applies these two to scalars, and the device to the entries of tensors.
  SPECDEC_INLINE bool allows(float value) const {
    if (kind == SettingKind::kPenalty) return is_finite(value);
    if (kind == SettingKind::kDivisor) return value > 0.f && value < INFINITY;
    return kind == SettingKind::kFraction ? value >= 0.f && value <= 1.f
                                          : is_valid_temperature(value);
  }
  SPECDEC_INLINE bool allows(int64_t value) const {
    return kind != SettingKind::kCount || value >= 0;
  }
};

SPECDEC_ANYWHERE constexpr SettingRow setting_row(int name) {
  switch (name) {
#define SPECDEC_CASE(constant, text, kind, off, needs) \
  case constant:                                       \
    return {text, SettingKind::kind, off, Needs::needs};
    SPECDEC_SETTINGS(SPECDEC_CASE)
#undef SPECDEC_CASE
  }
  return {"draft_temperature", SettingKind::kMagnitude, 1, Needs::kNothing};
}

// A bit for each number that a kernel reads.
SPECDEC_ANYWHERE constexpr uint32_t settings_read(bool with_filters, bool with_edits) {
  uint32_t bits = 0;
  for (int name = 0; name < kSettingCount; ++name) {
    const SettingRow row = setting_row(name);
    const bool is_compiled = (with_filters || row.needs != Needs::kFilters) &&
                             (with_edits || row.needs != Needs::kEdits);
    if ((row.is_real() || row.is_integer()) && is_compiled) bits |= 1u << name;
  }
  return bits;
}

// One request's numbers. Those that its kernel does not read are off. So is one that its row does
// not allow, except that a temperature or a count then becomes 0.
struct SettingValues {
  float real[kSettingCount];
  int64_t integer[kSettingCount];
  bool are_valid = true;

  // `source` gives `real(name)` and `integer(name)`. In SGLang's own tensors, a top-k of 1 stands
  // for a greedy request, and a temperature may have overflowed.
  template <class Source>
  SPECDEC_INLINE SettingValues(const Source& source, uint32_t names, bool are_sglangs = false) {
    SPECDEC_UNROLL
    for (int name = 0; name < kSettingCount; ++name) {
      const SettingRow row = setting_row(name);
      const bool is_read = names >> name & 1;
      if (row.is_real()) {
        float value = is_read ? source.real(name) : float(row.off);
        if (row.kind == SettingKind::kMagnitude && are_sglangs) value = fminf(value, FLT_MAX);
        real[name] = row.allows(value) ? value : row.kind == SettingKind::kMagnitude ? 0 : row.off;
        are_valid &= row.allows(value);
      } else {
        const int64_t value = is_read ? source.integer(name) : row.off;
        integer[name] = row.allows(value) ? value : 0;
        are_valid &= row.allows(value);
      }
    }
    if (are_sglangs && integer[kTopK] == 1) real[kTemperature] = 0.f;
  }
};

}  // namespace specdec
