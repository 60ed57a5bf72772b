// The real walk, with its probabilities and its luck supplied by Python in float64.
#include <vector>

#include "core/noise.h"
#include "cpu/lanes.h"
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
  double (*coin)(int node, int child);  // a value that stands for it, asked only ahead of the walk
};

// A residual's token is drawn only once the walk ends with it, which spares the enumeration.
constexpr int kToBeDrawn = 1 << 20;

struct Distributions : Callbacks, DenseAnswers {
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

// Of the `listed` nodes, `size` have rows, and `ahead` after the root are opened ahead of the
// walk. Returns the number of accepted drafts, and puts the final token after them in `path`.
EXPORT int walk(Distributions* dists, int listed, int size, int ahead, const int* tokens,
                const int* parents, int is_chain, int drafting, int rule, int* path) {
  std::vector<Node> nodes(listed);
  std::vector<PausedVisit<double>> stack(size);
  for (int n = 0; n < listed; ++n)
    nodes[n] = {tokens[n], int16_t(parents[n]), 0, {0, {}, OpenedNode::kClosed}};
  Walk<cpu::OneLane, Distributions> walk({nodes.data(), size, bool(is_chain), listed},
                                         Drafting(drafting), Rule(rule), stack.data());
  for (int n = 0; n <= ahead; ++n) {
    OpenedNode& opened = nodes[n].opened;
    opened.token = dists->open(n);
    if (ahead == 0 || !is_chain || opened.token != kNone) continue;
    opened.first_p = dists->p(n, n + 1), opened.first_q = dists->q(n, n + 1);
    opened.first_coin = dists->coin(n, n + 1);
  }
  if (ahead > 0 && walk.can_leap()) walk.leap();
  do {
    if (walk.node > ahead) nodes[walk.node].opened.token = dists->open(walk.node);
  } while (walk.advance(*dists));
  for (int level = 0; level <= walk.depth; ++level) path[level] = walk.node_at(level);
  path[walk.depth + 1] = walk.token;
  return walk.depth;
}

EXPORT void philox_words(uint64_t key, Words* counter) { *counter = philox(key, *counter); }

// A negative `turn` is the first draw.
EXPORT uint32_t stream_of(int purpose, int node, int child, int turn, int is_backup) {
  Noise noise = Noise::of(0, 0, Purpose(purpose), node).for_child(child);
  if (turn >= 0) noise = noise.again(turn);
  return (is_backup ? noise.backup() : noise).stream;
}
