// A caller's argument, checked as it is converted. Every error names the argument.
#pragma once

#include <tvm/ffi/any.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/dtype.h>
#include <tvm/ffi/error.h>
#include <tvm/ffi/string.h>

#include <initializer_list>
#include <optional>
#include <string>

#include "core/history.h"
#include "core/views.h"
#include "rules/settings.h"

namespace specdec {

using tvm::ffi::AnyView;
using tvm::ffi::ShapeView;

template <class Sizes>
std::string shape_text(const Sizes& sizes) {
  std::string text;
  for (int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

inline std::string device_text(DLDevice device) {
  return device.device_type == kDLCPU ? "cpu" : "cuda:" + std::to_string(device.device_id);
}

inline std::string dtype_text(DLDataType dtype) {
  constexpr const char* kNames[] = {"int", "uint", "float", nullptr, "bfloat", "complex"};
  if (dtype.code == kDLBool) return "bool";
  const char* name = dtype.code < std::size(kNames) ? kNames[dtype.code] : "float";
  return (name ? name : "handle") + std::to_string(dtype.bits);
}

// A value that no kernel can take arrives as a string, in which Python's gate describes it.
class Argument {
 public:
  Argument(const char* name, AnyView value)
      : name_(name), value_(value), tensor_(tensor_in(value.CopyToTVMFFIAny())) {
    // The kernels take a null pointer for an argument that was left out.
    if (tensor_ && !tensor_->data && shape().Product() > 0) has_no_memory();
  }

  // An argument that, if it is a tensor, has to be on the device of `main`.
  Argument(const char* name, AnyView value, const Argument& main) : Argument(name, value) {
    if (!tensor_) return;
    const DLDevice own = tensor_->device, expected = main.tensor().device;
    if (own.device_type != expected.device_type || own.device_id != expected.device_id)
      bad_device(main);
  }

  const char* name() const { return name_; }

  [[noreturn]] void bad_value(const std::string& why) const {
    TVM_FFI_THROW(ValueError) << name_ << " " << why;
    __builtin_unreachable();
  }

  [[noreturn]] void bad_type(const std::string& expected) const {
    TVM_FFI_THROW(TypeError) << name_ << " must be " << expected << ", got " << type_text();
    __builtin_unreachable();
  }

  [[noreturn]] void bad_shape(const std::string& expected) const {
    bad_value("must have shape " + expected + ", got " + shape_text(shape()));
  }

  bool is_given() const { return value_.type_index() != kTVMFFINone; }
  bool is_tensor() const { return tensor_ != nullptr; }

  const DLTensor& tensor() const {
    if (!tensor_) not_a_tensor();
    return *tensor_;
  }

  ShapeView shape() const { return {tensor().shape, size_t(rank())}; }
  int rank() const { return tensor().ndim; }
  int64_t size(int axis) const { return tensor().shape[checked(axis)]; }
  int width() const { return tensor().dtype.bits / 8; }
  int64_t stride(int axis) const { return tensor().strides[checked(axis)] * width(); }
  char* data() const { return static_cast<char*>(tensor().data) + tensor().byte_offset; }

  bool has_dtype(int code, int bits) const {
    return tensor().dtype == DLDataType{uint8_t(code), uint8_t(bits), 1};
  }

  bool has_shape(std::initializer_list<int64_t> sizes) const {
    if (rank() != int(sizes.size())) return false;
    const int64_t* own = tensor().shape;
    for (int64_t size : sizes) {
      if (size != *own++) return false;
    }
    return true;
  }

  void expect_shape(std::initializer_list<int64_t> sizes) const {
    if (!has_shape(sizes)) bad_shape(shape_text(sizes));
  }

  Dtype float_dtype() const {
    if (has_dtype(kDLBfloat, 16)) return Dtype::kBFloat16;
    if (has_dtype(kDLFloat, 16)) return Dtype::kFloat16;
    if (has_dtype(kDLFloat, 32)) return Dtype::kFloat32;
    bad_type("float32, float16 or bfloat16");
  }

  // The first row along the last axis.
  Row row() const {
    const Dtype dtype = float_dtype();
    if (rank() < 1 || size(-1) < 1 || size(-1) > kMaxVocabulary) {
      bad_shape("[..., V] with a vocabulary size V from 1 to " + std::to_string(kMaxVocabulary));
    }
    return {data(), stride(-1), int(size(-1)), dtype, false};
  }

  Ids ids() const {
    if (!has_dtype(kDLInt, 32) && !has_dtype(kDLInt, 64)) bad_type("int32 or int64");
    return {data(), stride(0), stride(-1), width() == 8};
  }

  Ids ids_or_null() const { return is_given() ? ids() : Ids{}; }

  // These two are for specdec_jit's own values, which give 0 or null if they were left out.
  template <class T>
  T as() const {
    return T(is_given() ? value_.cast<int64_t>() : 0);
  }

  template <class T = int32_t>
  T* pointer() const {
    return is_given() ? reinterpret_cast<T*>(data()) : nullptr;
  }

  // One row for each request, or one for all.
  Ids ids_for_each(int64_t requests, int64_t columns) const {
    if (!has_shape({columns}) && !has_shape({requests, columns})) {
      bad_shape("[" + std::to_string(columns) + "] or " +
                shape_text(std::initializer_list<int64_t>{requests, columns}));
    }
    Ids found = ids();
    if (rank() == 1) found.stride = 0;
    return found;
  }

  // A TokenHistory's own table, from its first slot.
  History history() const { return {reinterpret_cast<TileHistory*>(data()), int(size(1))}; }

  int64_t integer() const {
    if (!holds(kTVMFFIInt)) bad_type("an int");
    return value_.cast<int64_t>();
  }

  // The scalar, or the tensor with its stride left to the caller.
  Setting reals() const {
    if (tensor_) {
      if (!has_dtype(kDLFloat, 32) && !has_dtype(kDLFloat, 64)) bad_type("float32 or float64");
      return {data(), 0, 0, width() == 8};
    }
    if (!holds(kTVMFFIFloat) && !holds(kTVMFFIInt)) bad_type("a number or a tensor");
    return {nullptr, 0, bit_cast<uint64_t>(value_.cast<double>()), true};
  }

  // A scalar or a tensor for a setting of that row's kind. The device checks a tensor's entries.
  Setting numbers(const SettingRow& row) const {
    const Setting setting = row.is_real() ? reals() : integers();
    if (tensor_) return setting;
    const Number number = setting.at(0).load();
    if (row.is_real() ? row.allows(number.real()) : row.allows(number.integer())) return setting;
    const std::string range = row.kind == SettingKind::kFraction  ? "from 0 to 1"
                              : row.kind == SettingKind::kPenalty ? "finite"
                              : row.kind == SettingKind::kDivisor ? "positive and finite in float32"
                              : row.is_real()                     ? "finite and at least 0"
                                                                  : "at least 0";
    bad_value("must be " + range + ", got " +
              (row.is_real() ? std::to_string(number.real()) : std::to_string(number.integer())));
  }

  float fraction() const {
    if (tensor_) bad_type("a number");
    return numbers({name_, SettingKind::kFraction}).at(0).load().real();
  }

  Setting integers() const {
    if (tensor_) {
      if (!has_dtype(kDLInt, 32) && !has_dtype(kDLInt, 64)) bad_type("int32 or int64");
      return {data(), 0, 0, width() == 8};
    }
    if (!holds(kTVMFFIInt)) bad_type("an int or a tensor");
    return {nullptr, 0, uint64_t(value_.cast<int64_t>()), true};
  }

  // Completes such a setting as one value for all, or a tensor of `count`.
  Setting one_each(Setting setting, int64_t count) const {
    if (!tensor_ || rank() == 0) return setting;
    expect_shape({count});
    setting.stride = stride(0);
    return setting;
  }

  template <class T>
  Output<T> output(std::initializer_list<int64_t> sizes) const {
    constexpr bool kReal = std::is_floating_point_v<T>;
    if (!has_dtype(kReal ? kDLFloat : kDLInt, 32)) bad_type(kReal ? "float32" : "int32");
    expect_shape(sizes);
    return {data(), stride(0), stride(-1)};
  }

 private:
  static const DLTensor* tensor_in(const TVMFFIAny& value) {
    if (value.type_index == kTVMFFITensor) return TVMFFITensorGetDLTensorPtr(value.v_obj);
    return value.type_index == kTVMFFIDLTensorPtr ? static_cast<DLTensor*>(value.v_ptr) : nullptr;
  }

  // A call runs dozens of checks. With their messages out of line, they inline to a few compares.

  [[noreturn, gnu::noinline]] void not_a_tensor() const { bad_type("a tensor"); }

  [[noreturn, gnu::noinline]] void has_no_memory() const { bad_value("has no memory"); }

  [[noreturn, gnu::noinline]] void too_few_dimensions() const {
    bad_value("has too few dimensions: its shape is " + shape_text(shape()));
  }

  [[noreturn, gnu::noinline]] void bad_device(const Argument& main) const {
    bad_value("is on " + device_text(tensor_->device) + ", but " + main.name_ + " is on " +
              device_text(main.tensor().device));
  }

  // A negative axis counts from the end.
  int checked(int axis) const {
    const int from_start = axis < 0 ? axis + rank() : axis;
    if (from_start < 0 || from_start >= rank()) too_few_dimensions();
    return from_start;
  }

  bool holds(int type_index) const { return value_.type_index() == type_index; }

  std::string type_text() const {
    if (tensor_) return "a tensor of " + dtype_text(tensor_->dtype);
    const auto description = value_.as<tvm::ffi::String>();
    return description ? std::string(*description) : value_.GetTypeKey();
  }

  const char* name_;
  AnyView value_;
  const DLTensor* tensor_;
};

}  // namespace specdec
