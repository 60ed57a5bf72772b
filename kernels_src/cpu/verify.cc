#include <vector>

#include "cpu/passes.h"
#include "ffi/backend.h"
#include "rules/verifier.h"

namespace specdec {

namespace {

struct Values {
  const VerifyArgs& args;
  int64_t request;

  float real(SettingName name) const { return args.settings[name].at(request).load().real(); }
  int64_t integer(SettingName name) const {
    return args.settings[name].at(request).load().integer();
  }
};

}  // namespace

void run(const VerifyArgs& args, const Launch&) {
  std::vector<Node> nodes(args.nodes);
  std::vector<int> path(args.nodes);
  cpu::Passes passes;
  for (int64_t index = 0; index < args.requests; ++index) {
    for (int n = 0; n < args.nodes; ++n) read_node(args, index, n, nodes[n]);
    const Request request(args, index, span_of(args, index), Values{args, index});
    Verifier<cpu::Passes> verifier(args, request, passes, nodes.data(), path.data());
    auto walk = verifier.start();
    do {
      verifier.open(walk.node);
    } while (walk.advance(verifier));
    verifier.write(walk);
  }
}

}  // namespace specdec
