#include "ops/propose/args.h"
#include "ops/verify/launch.h"

namespace specdec {

void run(const ProposeArgs& args, const Launch& launch) {
  using namespace cuda;
  const int features = args.has_edits ? kEditedProposal : kProposal;
  const char* cubin = Cubins::supplied().serving(features * kPackings + int(packing_of(args)));
  Kernel<ProposeArgs, Plan>& kernel = kernel_in<ProposeArgs>(cubin, "specdec_propose");
  Stream stream(launch);
  const Capacity capacity = kernel.capacity(stream);

  const int64_t rows = args.requests * args.rows;
  const int stripes = stripe_count(args.target.first.size);
  Schedule s =
      as_forced(choose_resident(rows, stripes, capacity), stripes, capacity, launch.schedule);
  Plan plan{};
  const size_t shared_bytes = fit_staging(args, capacity, s, plan);
  kernel.launch(stream, capacity, {rows, s.blocks, s.warps + 1, shared_bytes}, args, plan);
}

}  // namespace specdec
