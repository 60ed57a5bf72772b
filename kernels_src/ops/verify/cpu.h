// Verifies one request after another on a CPU thread.
#pragma once

#include <vector>

#include "cpu/for_each_item.h"
#include "cpu/passes.h"
#include "cpu/threads.h"
#include "ops/tuner/learning.h"
#include "ops/verify/verifier.h"

namespace specdec::cpu {

class Workspace {
  std::vector<char> memory_;
  // The nodes to open before the walk, as a GPU does. Only tests ask for several.
  const int window_;

 public:
  const Scratch scratch;
  Passes passes;

  Workspace(const VerifyArgs& args, const Schedule& schedule)
      : memory_(Scratch::bytes(args)),
        window_(std::clamp(schedule.teams, 1, greater(args.nodes, 1))),
        scratch(memory_.data(), args.nodes) {}

  // The request's nodes are in `scratch`.
  template <class Args>
  void verify(const Args& args, Request request) {
    Verifier<Passes> verifier(args, request, passes, scratch);
    const auto open = [&](int node) {
      while (!scratch.nodes[node].opened.is_open()) verifier.ask_for(node), verifier.open(node);
    };
    passes.draft_list().forget<OneLane>();
    verifier.check_drafts();
    for (int node = window_ - 1; node >= 0; --node) open(node);
    if (window_ > 1 && verifier.can_leap()) verifier.leap();
    do open(verifier.node());
    while (verifier.advance());
    write_result(args, request, verifier);
  }

  // Comes after `verify`, if the call has `logprobs`.
  template <class Args>
  void describe(const Args& args, const Request& request) {
    for (int depth = 0; depth < args.nodes; ++depth) {
      const Emitted emitted = emitted_at(args, request.index, depth);
      if (emitted.token >= 0) RowDescriber(args, args.logprobs, request, passes, emitted).write();
      complete_description<OneLane>(args, emitted);
    }
  }
};

// Calls `action(workspace, index)` for each request.
template <class Action>
void for_each_request(const VerifyArgs& args, const Launch& launch, Action action) {
  share_out(args.requests, int64_t(args.nodes) * args.longest_row(), launch, [&] {
    return [&, work = Workspace(args, launch.schedule)](int64_t index) mutable {
      action(work, index);
    };
  });
}

// `read(workspace, index)` returns a request, and leaves its nodes and its edits in the workspace.
template <class Args, class Read>
void verify_all(const Args& args, const Launch& launch, Read read) {
  for_each_request(args, launch, [&](Workspace& work, int64_t index) {
    const Request request = read(work, index);
    work.verify(args, request);
    if (args.logprobs.is_wanted) work.describe(args, request);
  });
  if (!args.described) return;
  const Learning<Args> learning{lessons_of(args)};
  for_each_request(learning.args, launch, [&](Workspace& work, int64_t item) {
    work.describe(learning.args, read(work, learning.args.logprobs.request_of(item)));
  });
  for_each_item(learning, learning.items());
}

}  // namespace specdec::cpu
