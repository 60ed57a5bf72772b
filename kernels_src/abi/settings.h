// The per-request settings. One table says how each is parsed, which values it may take, and what
// a call needs once it uses that setting.
//
// A new number is one row here. Every export that samples then takes it by its name, and the rules
// find each request's value in `SettingValues`. A field of specdec_jit.Sampling makes it public.
#pragma once

#include <cstdint>

namespace specdec {

enum class SettingKind : uint8_t {
  kMagnitude,  // a finite real number, at least 0
  kFraction,   // a real number from 0 to 1
  kPenalty,    // a finite real number
  kDivisor,    // a finite real number, above 0
  kInteger,    // any integer
  kCount,      // an integer, at least 0
  kOther,      // a list, a table or a choice, which ops/verify/call.h reads by its name
};

enum class Needs : uint8_t {
  kNothing,
  kFilters,   // a kernel with filters
  kEdits,     // a kernel with edits
  kHistory,   // that kernel, and a history
  kStopping,  // the outputs that report stops
};

// clang-format off
#define SPECDEC_SETTINGS(ROW)                                                      \
  /*  constant            name                  kind        when off   needs    */ \
  ROW(kTemperature,       "temperature",        kMagnitude, 1,         kNothing)   \
  ROW(kTopK,              "top_k",              kInteger,   0,         kFilters)   \
  ROW(kTopP,              "top_p",              kFraction,  1,         kFilters)   \
  ROW(kMinP,              "min_p",              kFraction,  0,         kFilters)   \
  ROW(kSeed,              "seed",               kInteger,   0,         kNothing)   \
  ROW(kOffset,            "offset",             kInteger,   0,         kNothing)   \
  ROW(kStopTokens,        "stop_tokens",        kOther,     0,         kStopping)  \
  ROW(kBudget,            "max_tokens",         kCount,     INT64_MAX, kStopping)  \
  ROW(kConvention,        "convention",         kOther,     0,         kNothing)   \
  ROW(kMinTokens,         "min_tokens",         kInteger,   0,         kEdits)     \
  ROW(kRepetitionPenalty, "repetition_penalty", kDivisor,   1,         kHistory)   \
  ROW(kPresencePenalty,   "presence_penalty",   kPenalty,   0,         kHistory)   \
  ROW(kFrequencyPenalty,  "frequency_penalty",  kPenalty,   0,         kHistory)   \
  ROW(kHistory,           "history",            kOther,     0,         kNothing)   \
  ROW(kBiasIds,           "bias_ids",           kOther,     0,         kEdits)     \
  ROW(kBiasValues,        "bias_values",        kOther,     0,         kNothing)   \
  ROW(kDraftInvariant,    "draft_invariant",    kInteger,   0,         kNothing)
// clang-format on

// The drafter's temperature is read like a setting, but it is not a field of `Sampling`.
#define SPECDEC_CONSTANT(constant, ...) constant,
enum SettingName { SPECDEC_SETTINGS(SPECDEC_CONSTANT) kDraftTemperature, kSettingCount };
#undef SPECDEC_CONSTANT

constexpr int kSamplingFields = kDraftTemperature;

}  // namespace specdec
