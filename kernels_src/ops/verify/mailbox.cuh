// Hands an opened node from one team to the others through global memory. mailbox_lease.h says how
// launches share the mailboxes.
#pragma once

#include "cuda/runtime/capacity.h"
#include "cuda/warp/lanes.cuh"
#include "ops/verify/plan.h"
#include "rules/tree.h"

namespace specdec::cuda {

// Carries the first `kWords` of an `OpenedNode`. Each cell holds two words and the tag, and is
// stored and loaded as a whole. So no fence is needed, and delivery takes one store and one load.
template <int kWords>
class Mailbox {
 public:
  SPECDEC_INLINE static Mailbox& of(const MailboxLease& lease, uint32_t node_in_batch);

  // By a whole warp, well before the message is due, so that delivery does not wait for memory.
  SPECDEC_INLINE void prefetch() const {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address(min(lane_here(), kCells - 1))));
  }

  // By a whole warp.
  SPECDEC_INLINE void post(uint64_t tag, const OpenedNode& opened) {
    if (lane_here() >= kCells) return;
    const uint32_t* words = reinterpret_cast<const uint32_t*>(&opened) + 2 * lane_here();
    asm volatile(
        "{ .reg .b128 cell; mov.b128 cell, {%1, %2};"
        " st.relaxed.gpu.global.b128 [%0], cell; }" ::"l"(address(lane_here())),
        "l"(uint64_t(words[1]) << 32 | words[0]), "l"(tag)
        : "memory");
  }

  // By one lane. Looks once, and returns whether the message has come. If not, `opened` stays as it
  // is.
  SPECDEC_INLINE bool poll(uint64_t tag, OpenedNode& opened) const {
    Cell got[kCells];
#pragma unroll
    for (int i = 0; i < kCells; ++i) {
      asm volatile(
          "{ .reg .b128 cell; ld.relaxed.gpu.global.b128 cell, [%2];"
          " mov.b128 {%0, %1}, cell; }"
          : "=l"(got[i].words), "=l"(got[i].tag)
          : "l"(address(i))
          : "memory");
    }
    uint64_t differences = 0;
#pragma unroll
    for (const Cell& cell : got) differences |= cell.tag ^ tag;
    if (differences) return false;
#pragma unroll
    for (int i = 0; i < 2 * kCells; ++i) {
      reinterpret_cast<uint32_t*>(&opened)[i] = uint32_t(got[i / 2].words >> i % 2 * 32);
    }
    return true;
  }

 private:
  static constexpr int kCells = (kWords + 1) / 2;
  static_assert(2 * kCells <= OpenedNode::kAllWords);

  struct alignas(16) Cell {
    uint64_t words, tag;
  };

  SPECDEC_INLINE size_t address(int cell) const { return __cvta_generic_to_global(cells_ + cell); }

  Cell cells_[kCells];
};

template <int kWords>
static __device__ Mailbox<kWords> mailboxes[kMailboxes];
static __device__ unsigned long long run_counters[kRunCounters];

template <int kWords>
SPECDEC_INLINE Mailbox<kWords>& Mailbox<kWords>::of(const MailboxLease& lease,
                                                    uint32_t node_in_batch) {
  return mailboxes<kWords>[(lease.first_mailbox + node_in_batch) % kMailboxes];
}

// Once in each block, by warp 0. Lane 0 gets the ticket. A run's blocks together add exactly
// one step to the counter, so in whatever order they come, they all find it within the same step.
SPECDEC_INLINE uint64_t draw_ticket(const MailboxLease& lease) {
  if (!lease.counter || lane_here() > 0) return lease.serial;
  // Were the address plainly the same in all lanes, the compiler would wait here for the result.
  return atomicAdd(&run_counters[lease.counter + threadIdx.x],
                   blockIdx.x ? 1 : kRunStep - (gridDim.x - 1));
}

SPECDEC_INLINE uint64_t tag_of(const MailboxLease& lease, uint64_t ticket) {
  return ticket / kRunStep * kRunStep | lease.counter;
}

// A launch that uses mailboxes has at most one team for each.
static_assert(kRunCounters <= kRunStep && kMailboxes * kMaxTeamBlocks <= kRunStep);

}  // namespace specdec::cuda
