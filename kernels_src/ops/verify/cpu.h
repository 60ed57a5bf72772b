// Verifies one request after another on the CPU.
#pragma once

#include <vector>

#include "core/launch.h"
#include "cpu/passes.h"
#include "ops/verify/verifier.h"

namespace specdec::cpu {

class Workspace {
  std::vector<char> memory_;
  const int scouts_;  // the nodes to open ahead of the walk, as a GPU does. Only tests ask for any.

 public:
  const Scratch scratch;
  Passes passes;

  Workspace(const VerifyArgs& args, const Schedule& schedule)
      : memory_(Scratch::bytes(args)),
        scouts_(std::clamp(schedule.teams, 1, greater(args.nodes, 1)) - 1),
        scratch(memory_.data(), args.nodes) {}

  // The request's nodes are in `scratch`.
  template <class Args>
  void verify(const Args& args, const Request& request) {
    Verifier<Passes> verifier(args, request, passes, scratch);
    const auto open = [&](int node) { verifier.ask_for(node), verifier.open(node); };
    for (int node = scouts_; node >= 0; --node) open(node);
    if (scouts_ > 0) verifier.leap(scouts_);
    while (verifier.advance()) {
      if (verifier.node() > scouts_) open(verifier.node());
    }
    write_result(args, request, verifier);
  }
};

}  // namespace specdec::cpu
