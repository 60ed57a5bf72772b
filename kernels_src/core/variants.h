// Kernels that are compiled apart from their module, one for each variant.
//
// A call that needs a variant for the first time launches nothing. Its export returns the variant's
// number instead, and specdec_jit/_launch/supplier.py supplies a kernel and calls again.
#pragma once

#include <map>
#include <mutex>
#include <set>
#include <string>

namespace specdec {

// Thrown by `run`, and caught by the export.
struct MissingVariant {
  int number;
};

// The cubins that have been supplied to this module. They live as long as the process.
class Cubins {
 public:
  static Cubins& supplied() {
    static Cubins& all = *new Cubins;
    return all;
  }

  // Equal cubins are kept once, so that the variants that share the general kernel load it once.
  void assign(int variant, std::string cubin) {
    const std::lock_guard<std::mutex> lock(mutex_);
    assigned_[variant] = cubins_.insert(std::move(cubin)).first->data();
  }

  const char* serving(int variant) {
    const std::lock_guard<std::mutex> lock(mutex_);
    const auto found = assigned_.find(variant);
    if (found == assigned_.end()) throw MissingVariant{variant};
    return found->second;
  }

 private:
  std::mutex mutex_;
  std::set<std::string> cubins_;
  std::map<int, const char*> assigned_;
};

}  // namespace specdec
