// Gives a launch its mailboxes, and a tag that tells its messages from all others.
//
// The mailboxes are a ring in the kernel's own memory, and each launch takes the next few. So
// nothing is allocated or cleared, and nothing belongs to a stream. Launches that meet in a mailbox
// lose time, as a team then misses a message, but never take each other's.
//
// An eager launch is tagged with a serial number. A captured one runs many times with the same
// arguments, so it borrows a counter on the device, which numbers its runs. A graph's clones share
// that counter. They also share their inputs, so if they run at once, either's message is right.
#pragma once

#include <atomic>
#include <numeric>
#include <optional>
#include <vector>

#include "cuda/runtime/stream.h"
#include "ops/verify/plan.h"

namespace specdec::cuda {

// The numbers of the counters that no graph holds. A number stands for that counter on any device.
class RunCounters {
 public:
  // Until CUDA destroys the last copy of the graph. CUDA is never called under the mutex, which its
  // own thread takes then.
  static std::optional<uint32_t> lend_to(cudaGraph_t graph) {
    const std::optional<uint32_t> counter = all().take();
    if (!counter) return counter;
    const auto give_back = [](void* number) { all().put(reinterpret_cast<uintptr_t>(number)); };
    cudaUserObject_t object;
    check(cudaUserObjectCreate(&object, reinterpret_cast<void*>(uintptr_t(*counter)), give_back, 1,
                               cudaUserObjectNoDestructorSync),
          "lending a counter to a graph");
    check(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove),
          "lending a counter to a graph");
    return counter;
  }

 private:
  RunCounters() : spare_(kRunCounters - 1) { std::iota(spare_.begin(), spare_.end(), 1); }

  static RunCounters& all() {
    static RunCounters& all = *new RunCounters;  // graphs may outlive static destructors
    return all;
  }

  std::optional<uint32_t> take() {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (spare_.empty()) return std::nullopt;
    const uint32_t counter = spare_.back();
    spare_.pop_back();
    return counter;
  }

  void put(uint32_t counter) {
    const std::lock_guard<std::mutex> lock(mutex_);
    spare_.push_back(counter);
  }

  std::mutex mutex_;
  std::vector<uint32_t> spare_;
};

// Returns nothing if graphs hold all the counters.
inline std::optional<MailboxLease> lease_mailboxes(Stream& stream, uint32_t count) {
  // A poll is a trip to the L2 cache, so these take about 100 us.
  constexpr int kPolls = 512;
  static std::atomic<uint32_t> next_mailbox{0};
  static std::atomic<uint64_t> next_serial{kRunStep};  // unused mailboxes have the tag 0
  const cudaGraph_t graph = stream.graph_in_capture();
  const std::optional<uint32_t> counter = graph ? RunCounters::lend_to(graph) : 0;
  if (!counter) return std::nullopt;
  const int forced_polls = stream.launch.schedule.polls;
  return MailboxLease{forced_polls ? forced_polls : kPolls, next_mailbox.fetch_add(count), *counter,
                      next_serial.fetch_add(kRunStep)};
}

}  // namespace specdec::cuda
