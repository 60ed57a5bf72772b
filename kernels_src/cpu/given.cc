#include "rules/given.h"

#include <vector>

#include "cpu/passes.h"
#include "ffi/backend.h"

namespace specdec {

namespace {

struct WeighingLane : cpu::OneLane {
  template <class Share>
  static void weigh(float* masses, int count, Share share) {
    each(count, [&](int part) {
      masses[part] = 0.f;
      each(kLanes, [&](int lane) { masses[part] += share(part, lane); });
    });
  }
};

template <Given kGiven>
void verify_all(const GivenArgs& args) {
  std::vector<char> memory(GivenScratch::bytes(args.nodes));
  for (int64_t index = 0; index < args.requests; ++index) {
    GivenRequest<WeighingLane, kGiven>(args, index, memory.data()).verify();
  }
}

}  // namespace

void run(const GivenArgs& args, const Launch&) {
  if (args.given == Given::kPicks) return verify_all<Given::kPicks>(args);
  if (args.given == Given::kTarget) return verify_all<Given::kTarget>(args);
  verify_all<Given::kBoth>(args);
}

}  // namespace specdec
