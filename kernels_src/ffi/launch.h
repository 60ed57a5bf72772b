// What bounds and steers a launch. Included once by every module.
#pragma once

#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include "core/launch.h"
#include "core/variants.h"
#include "ffi/argument.h"

namespace specdec {

inline std::string too_many_rows() {
  return "has more than " + std::to_string(kMaxRequests) + " rows";
}

inline thread_local Schedule forced_schedule{};
inline thread_local int cpu_threads = 1;

inline void force_schedule(int blocks, int warps, int teams, int polls) {
  forced_schedule = {blocks, warps, teams, polls};
}

inline void set_threads(int count) { cpu_threads = count; }

inline void serve_variant(int variant, tvm::ffi::Bytes cubin) {
  Cubins::supplied().assign(variant, {cubin.data(), cubin.size()});
}

}  // namespace specdec

TVM_FFI_DLL_EXPORT_TYPED_FUNC(force_schedule, specdec::force_schedule)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(set_threads, specdec::set_threads)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(serve_variant, specdec::serve_variant)
