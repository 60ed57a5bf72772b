// The limits within which a schedule is chosen.
#pragma once

#include <cstddef>
#include <cstdint>

namespace specdec::cuda {

inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The most that a block can have on sm_86, sm_89 and sm_120, which have the least.
constexpr size_t kSharedBytes = 99 << 10;

constexpr int kMaxTeamBlocks = 16;

// What one kernel can count on, on one device.
struct Capacity {
  bool from_sm90;  // the kernel was built with clusters and programmatic dependent launch
  int processors;
  int warps;         // resident on one processor
  int block_warps;   // at most
  int team_blocks;   // at most
  int shared_bytes;  // dynamic, for a block, at most
  int processor_shared_bytes;

  // Clusters cannot use the processors that are left over in each group. By log2 of their size.
  int reachable[5];

  // The dynamic shared memory of each, if this many blocks are to share a processor.
  int shared_bytes_among(int blocks) const {
    return processor_shared_bytes / blocks - (processor_shared_bytes - shared_bytes);
  }

  int64_t resident_teams(int blocks, int team_warps) const {
    return int64_t(reachable[31 - __builtin_clz(blocks)]) * (warps / team_warps) / blocks;
  }
};

}  // namespace specdec::cuda
