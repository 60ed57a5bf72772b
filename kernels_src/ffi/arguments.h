// The values of a call that come as one list, in the order in which specdec_jit passes them.
#pragma once

#include "ffi/launch.h"

namespace specdec {

using tvm::ffi::PackedArgs;

class Arguments {
 public:
  Arguments(PackedArgs values, const char* main_name) : values_(values), main(main_name, take()) {}

  Argument next(const char* name) { return Argument(name, take(), main); }

  template <class T>
  T next_as() {
    return take().cast<T>();
  }

 private:
  AnyView take() {
    TVM_FFI_ICHECK_LT(taken_, values_.size());
    return values_[taken_++];
  }

  PackedArgs values_;
  int taken_ = 0;

 public:
  const Argument main;  // the first, which decides the device
};

}  // namespace specdec

// Exports a function that takes its arguments as one list.
#define SPECDEC_EXPORT(name)                                                         \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void*, const TVMFFIAny* values, \
                                                     int32_t count, TVMFFIAny*) {    \
    TVM_FFI_SAFE_CALL_BEGIN();                                                       \
    specdec::name({reinterpret_cast<const tvm::ffi::AnyView*>(values), count});      \
    TVM_FFI_SAFE_CALL_END();                                                         \
  }
