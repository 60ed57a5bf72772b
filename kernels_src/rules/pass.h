// The full-vocabulary passes that the rules ask a backend for.
#pragma once

#include "rules/noise.h"
#include "rules/row.h"

namespace specdec {

// A row read as a distribution.
struct Term {
  Row row;
  float scale;
  float max;     // kResidual only: the row's largest logit
  float factor;  // kResidual only: what its weights are multiplied by
};

struct Pass {
  enum Kind : uint8_t {
    kSurvey,    // the largest logit and total weight of p, and apart from that of q. With a scale
                // of 0, the first token that has the largest logit.
    kResidual,  // the total of max(p - q, 0)
    kEnd,       // no more passes for this request
  };

  Term p, q;
  Noise noise;
  const char* likely_next;  // a hint: the row that the next survey will probably be of, or null
  Kind kind;
  bool with_q;
  bool draws;  // a token, in proportion to the residual or, in a survey without q, to p
};

struct Tally {
  float max;   // not finite if the row is broken: it has a NaN, a +inf, or only -inf
  float mass;  // the total weight, relative to `max`
  int token;   // -1 if there was nothing to draw
};

struct Tallies {
  Tally p, q;
};

SPECDEC_INLINE float weight(const Term& term, float logit) {
  return weight(logit, term.max, term.scale) * term.factor;
}

SPECDEC_INLINE float residual_weight(const Term& p, float p_logit, const Term& q, float q_logit) {
  const float taken = weight(q, q_logit);
  return fmaxf(fmaf(weight(p_logit, p.max, p.scale), p.factor, -taken), 0.f);
}

}  // namespace specdec
