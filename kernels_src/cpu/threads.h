// Spreads the items of a call over threads. Each item is done whole by one of them, so results do
// not depend on their number.
#pragma once

#include <algorithm>
#include <atomic>
#include <future>
#include <vector>

#include "core/launch.h"

namespace specdec::cpu {

// Calls `make_worker()` on each thread, and what that returns with the items that the thread takes.
// Threads last for one call. A pool would have to survive forks, and compete with torch's.
template <class MakeWorker>
void share_out(int64_t items, int64_t tokens_each, const Launch& launch, MakeWorker make_worker) {
  constexpr int64_t kTokensWorthAThread = 1 << 17, kLeastCostOfAnItem = 1 << 8;
  const int64_t cost = std::max(tokens_each, kLeastCostOfAnItem);
  const int64_t threads =
      std::min({int64_t(launch.threads), items, items * cost / kTokensWorthAThread});
  const int64_t batch = std::max<int64_t>(kTokensWorthAThread / 8 / cost, 1);

  std::atomic<int64_t> taken{0};
  const auto work = [&] {
    auto worker = make_worker();
    for (int64_t first; (first = taken.fetch_add(batch)) < items;) {
      for (int64_t item = first; item < std::min(first + batch, items); ++item) worker(item);
    }
  };
  // Where no thread can be started, `async` leaves its task to `get`, which finds nothing to do.
  std::vector<std::future<void>> helpers;
  for (int64_t helper = 1; helper < threads; ++helper) helpers.push_back(std::async(work));
  work();
  for (std::future<void>& helper : helpers) helper.get();
}

}  // namespace specdec::cpu
