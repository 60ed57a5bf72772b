// Launches the variant of the verification kernel that a call needs.
#pragma once

#include "core/variants.h"
#include "cuda/runtime/kernel.h"
#include "ops/verify/mailbox_lease.h"
#include "ops/verify/schedule.h"
#include "ops/verify/variant.h"
#include "ops/verify/verifier.h"

namespace specdec::cuda {

template <class Args>
Kernel<Args, Plan>& kernel_in(const char* cubin) {
  static std::mutex mutex;
  static auto& kernels = *new std::map<const char*, Kernel<Args, Plan>>;
  const std::lock_guard<std::mutex> lock(mutex);
  return kernels.try_emplace(cubin, cubin, "specdec_verify").first->second;
}

template <class Args>
void launch_verify(const Args& args, const Launch& launch) {
  Kernel<Args, Plan>& kernel = kernel_in<Args>(Cubins::supplied().serving(variant_of(args)));
  Stream stream(launch);
  const Capacity capacity = kernel.capacity(stream);
  Plan plan{choose_teams(args, capacity, launch.schedule)};
  if (plan.teams > 1 && !args.children) {
    const auto lease = lease_mailboxes(stream, args.requests * args.nodes);
    if (lease) plan.lease = *lease;
    if (!lease) plan.teams = 1;
  }
  const Schedule s = choose_schedule(args, capacity, plan.teams, launch.schedule);
  kernel.launch(stream, capacity,
                {args.requests * s.teams, s.blocks, s.warps + 1, Scratch::bytes(args)}, args, plan);
}

}  // namespace specdec::cuda
