// Launches the variant of the verification kernel that a call needs.
#pragma once

#include "core/variants.h"
#include "cuda/runtime/for_each_item.cuh"
#include "ops/tuner/learning.h"
#include "ops/verify/mailbox_lease.h"
#include "ops/verify/schedule.h"
#include "ops/verify/variant.h"
#include "ops/verify/verifier.h"

namespace specdec::cuda {

template <class Args>
Kernel<Args, Plan>& kernel_in(const char* cubin, const char* name = "specdec_verify") {
  static std::mutex mutex;
  static auto& kernels = *new std::map<const char*, Kernel<Args, Plan>>;
  const std::lock_guard<std::mutex> lock(mutex);
  return kernels.try_emplace(cubin, cubin, name).first->second;
}

// Returns a block's dynamic shared memory, and leaves it only the readers that have room there.
inline size_t fit_staging(const VerifyArgs& args, const Capacity& capacity, Schedule& schedule,
                          Plan& plan) {
  if (!args.has_edits) return Scratch::bytes(args);
  plan.staging_offset = staging_offset(args);
  const int room = readers_among(1, args, capacity);
  if (room < 1) {
    throw std::runtime_error("specdec_jit: this GPU has too little shared memory for " +
                             std::to_string(args.nodes) +
                             " nodes with penalties, biases or min_tokens");
  }
  schedule.warps = std::min(schedule.warps, room);
  return plan.staging_offset + schedule.warps * sizeof(EditRoom);
}

// A processor's warps are divided among its share of the rows, so that all are read at once.
template <class Args>
void launch_description(Args args, const char* cubin, Stream& stream) {
  if (!(features_of(args) & kUsesEdits)) args.notes = {};
  Kernel<Args, Plan>& kernel = kernel_in<Args>(cubin);
  const Capacity capacity = kernel.capacity(stream);
  const int64_t rows = args.requests * args.nodes;
  const int most_blocks = args.notes.data ? 4 : 2;
  const int blocks = blocks_with_room(
      std::min<int64_t>(divide_up(rows, capacity.processors), most_blocks), args, capacity);
  const int forced = stream.launch.schedule.warps;
  Schedule s{1, std::min({forced ? forced : readers_among(blocks, args, capacity),
                          capacity.block_warps - 1, stripe_count(args.target.first.size)})};
  Plan plan{};
  const size_t shared_bytes = fit_staging(args, capacity, s, plan);
  kernel.launch(stream, capacity, {rows, 1, s.warps + 1, shared_bytes}, args, plan);
}

template <class Args>
void launch_verify(const Args& args, const Launch& launch) {
  Kernel<Args, Plan>& kernel = kernel_in<Args>(Cubins::supplied().serving(variant_of(args)));
  // If this is missing, nothing has been launched yet.
  const char* describing = nullptr;
  if (args.logprobs.is_wanted || args.described)
    describing = Cubins::supplied().serving(describing_variant_of(args));
  Stream stream(launch);
  const Capacity capacity = kernel.capacity(stream);
  Plan plan{choose_teams(args, capacity, launch.schedule)};
  Schedule s = choose_schedule(args, capacity, plan.teams, launch.schedule);
  if (plan.teams > 1 && !args.children) {
    const int64_t nodes = args.requests * args.nodes;
    const bool splits = may_split_argmax(args, s);
    if (const auto lease = lease_mailboxes(stream, splits ? nodes * s.blocks : nodes)) {
      plan.lease = *lease, plan.part_stride = splits ? nodes : 0;
    } else {
      s = choose_schedule(args, capacity, plan.teams = 1, launch.schedule);
    }
  }
  const size_t shared_bytes = fit_staging(args, capacity, s, plan);
  kernel.launch(stream, capacity, {args.requests * s.teams, s.blocks, s.warps + 1, shared_bytes},
                args, plan);
  if (args.logprobs.is_wanted) launch_description(args, describing, stream);
  if (!args.described) return;
  const Learning<Args> learning{lessons_of(args)};
  launch_description(learning.args, describing, stream);
  for_each_item(learning, learning.items(), launch);
}

}  // namespace specdec::cuda
