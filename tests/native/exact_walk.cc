// The real walk, with its probabilities and its luck supplied by Python in float64.
#include <vector>

#include "cpu/passes.h"
#include "rules/walk.h"

using namespace specdec;

struct Callbacks {
  int (*open)(int node);
  double (*p)(int node, int child);
  double (*q)(int node, int child);
  double (*residual)(int node, double w, double tau, int begin, int end);
  double (*q_without)(int node, int begin, int end);
  int (*accepts)(int node, int child, double bound);
  int (*stops)(int node, double bound);
  double (*typical_bound)(int node);
};

// A residual's token is drawn only once the walk ends with it, which spares the enumeration.
constexpr int kToBeDrawn = 1 << 20;

struct Laws : Callbacks {
  using Real = double;

  int rank(int node) const { return node; }

  Chance<double> chance(int node, int child) const { return {p(node, child), q(node, child)}; }

  Residual<double> residual(int node, double w, double tau, const Siblings& without) const {
    const double mass = Callbacks::residual(node, w, tau, without.begin, without.end);
    return {mass, mass > 0 ? kToBeDrawn : kNone};
  }

  double q_without(int node, const Siblings& without) const {
    return Callbacks::q_without(node, without.begin, without.end);
  }
};

#define EXPORT extern "C" __attribute__((visibility("default")))

// Returns the number of accepted drafts, and puts the final token after them in `path`.
EXPORT int walk(Laws* laws, int size, const int* tokens, const int* parents, int is_chain,
                int drafting, int rule, int* path) {
  std::vector<Node> nodes(size);
  std::vector<Visit<double>> stack(size);
  for (int n = 0; n < size; ++n) nodes[n] = {tokens[n], parents[n], {}};
  Walk<cpu::OneLane, Laws> walk({nodes.data(), size, bool(is_chain)}, Drafting(drafting),
                                Rule(rule), path, stack.data());
  do {
    nodes[walk.node].opened.token = laws->open(walk.node);
  } while (walk.advance(*laws));
  for (int level = 0; level <= walk.depth; ++level) path[level] = walk.node_at(level);
  path[walk.depth + 1] = walk.token;
  return walk.depth;
}

EXPORT void philox_words(uint64_t key, Words* counter) { *counter = philox(key, *counter); }
