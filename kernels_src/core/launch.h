// Where and how an op runs. Each op declares `run(args, launch)` beside its arguments, and a module
// links the one backend that defines it.
#pragma once

#include "abi/constants.h"

namespace specdec {

// How a launch is laid out on the GPU. Results never depend on it. A field of 0 is chosen from the
// device and the problem; only tests and tuning set the others.
struct Schedule {
  int blocks;  // that share a row
  int warps;   // that read rows, per block
  int teams;   // of such blocks per request, each opening one node at a time
  int polls;   // that a block spends on the findings of another team
};

struct Launch {
  int device;
  void* stream;
  Pdl pdl;
  Schedule schedule;
  int threads;  // that the CPU backend may use
};

}  // namespace specdec
