// What the host tells the verification kernel about its schedule.
#pragma once

#include "rules/edits.h"

namespace specdec::cuda {

constexpr uint32_t kMailboxes = 1 << 12, kRunCounters = 1 << 13;

// Serial numbers and counts of runs go up in this step. A tag has the counter's number below it.
constexpr uint64_t kRunStep = 1 << 20;

// A lane watches the mailbox of each team of its request.
constexpr int kMaxCrew = 32;

// A launch's share of the mailboxes. See mailbox_lease.h.
struct MailboxLease {
  int polls;  // of a mailbox, before a block gives up on it
  uint32_t first_mailbox;
  uint32_t counter;  // 0 for an eager launch
  uint64_t serial;
};

struct Plan {
  int teams;           // for each request
  MailboxLease lease;  // if a request's teams have anything to tell each other

  // There is a mailbox for each node. If greedy requests may split their argmax (see crew.cuh),
  // each further block of a team has one too, this many after the last block's. Otherwise it is 0.
  uint32_t part_stride;

  // With edits, each reader has an `EditRoom` in dynamic shared memory, after the `Scratch`.
  int staging_offset;

  SPECDEC_INLINE EditRoom* staging(void* nodes) const {
    return reinterpret_cast<EditRoom*>(static_cast<char*>(nodes) + staging_offset);
  }
};

}  // namespace specdec::cuda
