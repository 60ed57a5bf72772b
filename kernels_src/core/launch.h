// Where and how an op runs. Each op declares `run(args, launch)` beside its arguments, and a module
// links the one backend that defines it.
#pragma once

namespace specdec {

// How a launch is laid out on the GPU. Results never depend on it. A field of 0 is chosen from the
// device and the problem; only tests and tuning set the others.
struct Schedule {
  int blocks;  // that share a row
  int warps;   // that read rows, per block
  int teams;   // of such blocks per request, each opening one node at a time
  int polls;   // that a block spends on the findings of another team
};

// Programmatic dependent launch. Mirrored by `Pdl` in specdec_jit/_launch.py.
enum class Pdl {
  kOff,
  kStartAndReleaseEarly,  // the next kernel, too, may start before this one has written its outputs
  kStartEarly,            // while the kernel before finishes
};

struct Launch {
  int device;
  void* stream;
  Pdl pdl;
  Schedule schedule;
  int threads;  // that the CPU backend may use
};

}  // namespace specdec
