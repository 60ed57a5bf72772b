// The values of a call that come as one list, in the order in which specdec_jit passes them.
#pragma once

#include <tvm/ffi/container/array.h>

#include <utility>

#include "ffi/launch.h"
#include "ffi/overlap.h"
#include "rules/tree.h"

namespace specdec {

using tvm::ffi::PackedArgs;

// The values are a `Pdl`, the inputs and then the outputs, and those past the end are None. Every
// tensor passes through here, so that `launch` can compare them with each other.
class Arguments {
 public:
  Arguments(PackedArgs values, const char* main_name)
      : rest_{values.data(), values.data() + values.size()},
        pdl_(Pdl(next_as<int>())),
        main(main_name, take()) {
    note(main, false);
  }

  Argument next(const char* name) { return note({name, take(), main}, false); }
  Argument next_written(const char* name) { return note({name, take(), main}, true); }

  template <class T>
  Output<T> next_output(const char* name, std::initializer_list<int64_t> sizes) {
    return next_written(name).output<T>(sizes);
  }

  template <class T>
  T next_as() {
    return take().cast<T>();
  }

  // `read` takes its values from the next one if that is an array, and else from those after it.
  // It is told whether the group is whole, which None in place of the array denies.
  template <class Read>
  void read_group(Read read) {
    const AnyView head = take();
    const auto* array = head.as<tvm::ffi::ArrayObj>();
    if (!array) return read(head.type_index() != kTVMFFINone);
    const auto* items = reinterpret_cast<const AnyView*>(array->begin());
    const Range outer = std::exchange(rest_, {items, items + array->size()});
    read(true);
    rest_ = outer;
  }

  bool releases_early() const { return pdl_ == Pdl::kStartAndReleaseEarly; }

  // Once all arguments have been read: the main tensor's device, and the current stream there.
  Launch launch() const {
    const DLDevice device = main.tensor().device;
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

 private:
  struct Range {
    const AnyView *begin, *end;
  };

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

  [[noreturn, gnu::noinline]] static void too_many() {
    TVM_FFI_THROW(InternalError) << "an export was given too many tensors";
    __builtin_unreachable();
  }

  AnyView take() { return rest_.begin == rest_.end ? AnyView() : *rest_.begin++; }

  Argument note(const Argument& argument, bool is_written) {
    if (!argument.is_tensor()) return argument;
    if (count_ == std::size(noted_)) too_many();
    noted_[count_] = {argument.name(), Footprint(argument.tensor()), is_written};
    count_ += !noted_[count_].memory.is_empty();
    return argument;
  }

  Range rest_;
  const Pdl pdl_;
  Noted noted_[48];
  size_t count_ = 0;

 public:
  const Argument main;  // the first, which decides the device
};

// These two set `requests`, `nodes` and `tokens`, whose column n - 1 holds the token of node n.

template <class Args>
void read_chain_tokens(const Argument& drafts, Args& args) {
  if (drafts.rank() != 2 || drafts.size(1) >= kMaxNodes) {
    drafts.bad_shape("[B, K] with K at most " + std::to_string(kMaxNodes - 1));
  }
  args.requests = drafts.size(0);
  args.nodes = int(drafts.size(1)) + 1;
  args.tokens = drafts.ids();
}

template <class Args>
void read_tokens_with_root(const Argument& tokens, Args& args) {
  if (tokens.rank() != 2 || tokens.size(1) < 1 || tokens.size(1) > kMaxNodes) {
    tokens.bad_shape("[B, N] with N from 1 to " + std::to_string(kMaxNodes));
  }
  args.requests = tokens.size(0);
  args.nodes = int(tokens.size(1));
  args.tokens = tokens.ids();
  args.tokens.data += args.tokens.step;
}

}  // namespace specdec

// Exports a function that takes its arguments as one list. It returns None once it has launched, or
// else the number of the variant that it lacks.
#define SPECDEC_EXPORT(name)                                                             \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void*, const TVMFFIAny* values,     \
                                                     int32_t count, TVMFFIAny* result) { \
    TVM_FFI_SAFE_CALL_BEGIN();                                                           \
    try {                                                                                \
      specdec::name({reinterpret_cast<const tvm::ffi::AnyView*>(values), count});        \
    } catch (const specdec::MissingVariant& missing) {                                   \
      *result = tvm::ffi::AnyView(missing.number).CopyToTVMFFIAny();                     \
    }                                                                                    \
    TVM_FFI_SAFE_CALL_END();                                                             \
  }
