// The real walk, with its probabilities and its luck supplied by Python in float64.
#include <vector>

#include "cpu/passes.h"
#include "rules/walk.h"

using namespace specdec;

struct Laws {
  using Real = double;

  int (*open)(int node);
  double (*p)(int node, int child);
  double (*q)(int node, int child);
  int (*residual)(int node, double tau);
  int (*accepts)(int node, int child, double bound);

  Chance<double> chance(int node, int child) const { return {p(node, child), q(node, child)}; }
};

#define EXPORT extern "C" __attribute__((visibility("default")))

// Returns the number of accepted drafts, and puts the final token after them in `path`.
EXPORT int walk(Laws* laws, int size, const int* tokens, const int* parents, int sampled,
                int* path) {
  std::vector<Node> nodes(size);
  for (int n = 0; n < size; ++n) nodes[n] = {tokens[n], parents[n], {}};
  Walk<cpu::OneLane, Laws> walk({nodes.data(), size}, path, sampled);
  do {
    nodes[walk.node].opened.token = laws->open(walk.node);
  } while (walk.advance(*laws));
  path[walk.depth + 1] = walk.token;
  return walk.depth;
}

EXPORT void philox_words(uint64_t key, Words* counter) { *counter = philox(key, *counter); }
