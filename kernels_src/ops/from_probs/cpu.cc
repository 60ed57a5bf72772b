#include <vector>

#include "cpu/lanes.h"
#include "ops/from_probs/verifier.h"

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

template <Provided kProvided>
void verify_all(const FromProbsArgs& args) {
  std::vector<char> memory(FromProbsScratch::bytes(args.nodes));
  for (int64_t index = 0; index < args.requests; ++index) {
    FromProbsRequest<WeighingLane, kProvided>(args, index, memory.data()).verify();
  }
}

}  // namespace

void run(const FromProbsArgs& args, const Launch&) {
  if (args.provided == Provided::kPicks) return verify_all<Provided::kPicks>(args);
  if (args.provided == Provided::kTarget) return verify_all<Provided::kTarget>(args);
  verify_all<Provided::kBoth>(args);
}

}  // namespace specdec
