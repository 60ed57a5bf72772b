// The values of one call, from which the fields of its export's table fill themselves.
#pragma once

#include <tvm/ffi/container/array.h>

#include "abi/settings.h"
#include "ffi/launch.h"
#include "ffi/overlap.h"

namespace specdec {

// Python passes the places, a `Pdl`, and then the values in any order. The places have an entry
// for each field of the table: the number of its value, or one past the last if it has none.
class Values {
 public:
  enum Access { kRead, kWritten, kUnchecked };

  explicit Values(tvm::ffi::PackedArgs packed)
      : places_(*packed[0].as<tvm::ffi::ArrayObj>()),
        pdl_(Pdl(packed[1].cast<int>())),
        values_(packed.Slice(2)) {}

  // Returns the table's next field. The first one has to be a tensor, and decides the device.
  Argument take(const char* name, Access access) {
    if (taken_ == places_.size()) other_table();
    const int64_t place = AnyView(places_.begin()[taken_++]).CopyToTVMFFIAny().v_int64;
    const AnyView value = place < values_.size() ? values_[place] : AnyView();
    if (!main_) main_.emplace(name, value).tensor();
    const Argument argument(name, value, *main_);
    if (argument.is_tensor() && access != kUnchecked) note(argument, access == kWritten);
    return argument;
  }

  const Argument& main() const { return *main_; }
  bool releases_early() const { return pdl_ == Pdl::kStartAndReleaseEarly; }

  // Compares the tensors with each other, and returns their device and the current stream there.
  Launch launch() const {
    if (taken_ != places_.size()) other_table();
    const DLDevice device = main_->tensor().device;
    for (const Noted* own = noted_; own < noted_ + count_; ++own) {
      if (device.device_type != kDLCPU && own->memory.origin % own->memory.width != 0)
        refuse(*own, "does not start at a multiple of its element size");
      if (!own->is_written) continue;
      if (overlaps_itself(own->memory))
        refuse(*own, "is an expanded view, or has other elements that share memory");
      for (const Noted* other = noted_; other < noted_ + count_; ++other) {
        const bool is_compared = other < own || !other->is_written;
        if (is_compared && overlap(own->memory, other->memory))
          refuse(*own, "overlaps ", other->name);
      }
    }
    return {device.device_id, TVMFFIEnvGetStream(device.device_type, device.device_id), pdl_,
            forced_schedule, cpu_threads};
  }

  // Launches a bookkeeping task, which runs once for each item.
  template <class Task>
  void apply(const Task& task, int64_t items) const {
    if (items > kMaxRequests) main_->bad_value(too_many_rows());
    if (items > 0) run(task, items, launch());
  }

 private:
  struct Noted {
    const char* name;
    Footprint memory;
    bool is_written;
  };

  [[noreturn, gnu::noinline]] static void refuse(const Noted& tensor, const char* why,
                                                 const char* other = "") {
    TVM_FFI_THROW(ValueError) << tensor.name << " " << why << other;
    __builtin_unreachable();
  }

  [[noreturn, gnu::noinline]] static void other_table() {
    TVM_FFI_THROW(RuntimeError) << "specdec_jit has changed on disk since it was imported";
    __builtin_unreachable();
  }

  [[noreturn, gnu::noinline]] static void too_many() {
    TVM_FFI_THROW(InternalError) << "an export was given too many tensors";
    __builtin_unreachable();
  }

  void note(const Argument& argument, bool is_written) {
    if (count_ == std::size(noted_)) too_many();
    noted_[count_] = {argument.name(), Footprint(argument.tensor()), is_written};
    count_ += !noted_[count_].memory.is_empty();
  }

  const tvm::ffi::ArrayObj& places_;
  const Pdl pdl_;
  const tvm::ffi::PackedArgs values_;
  size_t taken_ = 0;
  std::optional<Argument> main_;
  Noted noted_[48];
  size_t count_ = 0;
};

template <Values::Access kAccess>
struct Field : Argument {
  Field(Values& in, const char* name) : Argument(in.take(name, kAccess)) {}
};

// The roles of fields. The first three hold a caller's values, which pass through Python's gate.
using Read = Field<Values::kRead>;
using Constant = Read;  // a float that must stay a number in a graph that torch records
using Written = Field<Values::kWritten>;
using Own = Field<Values::kUnchecked>;  // a number or a tensor that specdec_jit has made itself
using Made = Own;                       // a contiguous output that it has just allocated

// A field for each row of abi/settings.h.
struct Settings {
  Values& in;
#define SPECDEC_FIELD(constant, name, ...) {in, name},
  Read fields[kSamplingFields]{SPECDEC_SETTINGS(SPECDEC_FIELD)};
#undef SPECDEC_FIELD

  const Argument& operator[](int name) const { return fields[name]; }
};

}  // namespace specdec

// Exports a function that takes the table of the same name. The export returns None once it has
// launched, or else the number of the variant that it lacks.
#define SPECDEC_EXPORT(name)                                                               \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void*, const TVMFFIAny* packed,       \
                                                     int32_t count, TVMFFIAny* result) {   \
    TVM_FFI_SAFE_CALL_BEGIN();                                                             \
    try {                                                                                  \
      specdec::Values values({reinterpret_cast<const tvm::ffi::AnyView*>(packed), count}); \
      specdec::name(specdec::fields::name{values});                                        \
    } catch (const specdec::MissingVariant& missing) {                                     \
      *result = tvm::ffi::AnyView(missing.number).CopyToTVMFFIAny();                       \
    }                                                                                      \
    TVM_FFI_SAFE_CALL_END();                                                               \
  }
