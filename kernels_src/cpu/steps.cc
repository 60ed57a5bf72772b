#include "cpu/passes.h"
#include "ffi/backend.h"

namespace specdec {

void run(const Step& any, int64_t items, const Launch&) {
  std::visit(
      [&](const auto& step) {
        for (int64_t item = 0; item < items; ++item) step.template apply<cpu::OneLane>(item);
      },
      any);
}

}  // namespace specdec
