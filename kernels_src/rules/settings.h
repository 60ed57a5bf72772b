// Checks the values of the settings that abi/settings.h lists, and holds those of one request.
#pragma once

#include "abi/settings.h"
#include "core/row.h"

namespace specdec {

struct SettingRow {
  const char* name;
  SettingKind kind;
  int64_t off;
  Needs needs;

  SPECDEC_ANYWHERE constexpr bool is_real() const {
    return kind == SettingKind::kMagnitude || kind == SettingKind::kFraction ||
           kind == SettingKind::kPenalty || kind == SettingKind::kDivisor;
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
    const bool is_compiled =
        (with_filters || row.needs != Needs::kFilters) &&
        (with_edits || (row.needs != Needs::kEdits && row.needs != Needs::kHistory));
    if (row.kind != SettingKind::kOther && is_compiled) bits |= 1u << name;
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
