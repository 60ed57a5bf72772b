// The row passes on the CPU, a tile at a time.
#pragma once

#include "cpu/lanes.h"
#include "cpu/summary.h"
#include "rules/draft_list.h"
#include "rules/walk.h"

namespace specdec::cpu {

// The `Passes` of rules/distributions.h and of rules/filters.
class Passes {
 public:
  using Lanes = OneLane;
  static constexpr bool kTakesQ = true, kTakesFixed = true, kTakesTrees = true, kTakesChains = true,
                        kFilters = true, kEdits = true, kAnyRule = true, kMapsVocabulary = true,
                        kTakesLists = true, kTakesMarks = true, kTakesNotes = false;
  static constexpr Rule kRule = Rule::kToken;

  Edits& edits() { return edits_; }
  DraftList& draft_list() { return draft_list_; }

  void start(const Pass&) const {}

  static Row as_compiled(const Row& row) { return row; }

  Reductions finish(const Pass& pass) {
    return pass.kind == Pass::kRowStats ? row_stats(pass) : Reductions{residual(pass), {}};
  }

  void histogram(const Pass& pass) {
    const Keys keys(pass.p.dtype());
    const float cutoff = pass.cutoff.logit;
    for (Amount& bin : bins_) bin = {};
    for (int stripe = 0; stripe < stripe_count(pass.p.row.size); ++stripe) {
      if (is_cut_off(pass, stripe)) continue;
      each_tile(stripe, pass.p.row.size, [&](Tile& tile) {
        if (!pass.range.may_hold_some(tile.first / kTileSize)) return;
        load(pass.p, {}, tile);
        each_from(cutoff, tile, pass.p.row.size, [&](int token, float logit) {
          const uint32_t depth = pass.range.depth(pass.range.key_of(keys, token, logit, cutoff));
          if (depth > pass.range.span) return;
          Amount& bin = bins_[depth >> pass.range.shift];
          bin.mass += Amount::mass_of(weight(logit, pass.p.max, pass.p.scale)), ++bin.count;
          bin.is_fine |= bit_cast<uint32_t>(logit) & 0xffff;
        });
      });
    }
    for (int bin = 1; bin < KeyRange::kBins; ++bin)
      bins_[bin].mass += bins_[bin - 1].mass, bins_[bin].count += bins_[bin - 1].count;
  }

  Tally survey(const Pass& pass, const Survey& wanted) {
    const int size = pass.p.row.size;
    Tally tally{};
    for (int stripe = 0; stripe < stripe_count(size); ++stripe) {
      if (is_cut_off(pass, stripe)) continue;
      each_tile(stripe, size, [&](Tile& tile) {
        load(pass.p, {}, tile);
        each_from(pass.cutoff.logit, tile, size, [&](int token, float logit) {
          tally.counted += wanted.counted.keeps(token, logit);
          if (wanted.listed.keeps(token, logit) && tally.listed++ < Shortlist::kCapacity)
            shortlist_.best[tally.listed - 1] = {token, logit};
        });
      });
    }
    std::sort(shortlist_.best, shortlist_.best + lesser(tally.listed, Shortlist::kCapacity),
              [](Candidate a, Candidate b) {
                return a.logit != b.logit ? a.logit > b.logit : a.token < b.token;
              });
    return tally;
  }

  Shortlist& shortlist() { return shortlist_; }

  static float drawn_logit(const ScaledRow& p, int token) { return p.logit(token); }

  Amount down_to(int bin) const { return bins_[bin]; }

  void keep_stripe_stats(const Pass& stats, float max) {
    stripe_count_ = stripe_count(stats.p.row.size);
    for (int stripe = 0; stripe < stripe_count_; ++stripe) {
      float runs[kLanes * kRunSize], tops[kLanes];
      std::fill_n(runs, kLanes * kRunSize, -INFINITY);
      each_tile(stripe, stats.p.row.size, [&](Tile& tile) {
        load(stats.p, {}, tile);
        raise_runs(tile, runs);
      });
      float top = -INFINITY, second = -INFINITY;
      for (int lane = 0; lane < kLanes; ++lane) {
        tops[lane] = -INFINITY;
        for (int i = 0; i < kRunSize; ++i)
          tops[lane] = greater(tops[lane], runs[lane * kRunSize + i]);
        top = greater(top, tops[lane]);
      }
      for (const float own : tops) second = own < top ? greater(second, own) : second;
      stripes_[stripe] = StripeStats::of(top, second, p_.masses[stripe], max, stats.p.scale);
    }
  }

  template <class Value>
  auto sum_stripes(Value value) const {
    decltype(value(StripeStats{})) total = 0;
    for (int stripe = 0; stripe < stripe_count_; ++stripe) total += value(stripes_[stripe]);
    return total;
  }

  int backup_draw(const Pass& stats, float max, float dropped) const {
    float masses[kStripes];
    for (int stripe = 0; stripe < stripe_count_; ++stripe)
      masses[stripe] = stripes_[stripe].max > dropped ? p_.masses[stripe] : 0.f;
    return draw_from_p(stats, masses, max, stats.noise.backup());
  }

 private:
  static ScaledRow in_own_order(ScaledRow scaled) {
    scaled.vocabulary_map = {};
    return scaled;
  }

  static int draw_from_p(const Pass& stats, const float* masses, float max, const Noise& noise) {
    return draw(masses, stats.p.row.size, noise, [&](Tile& tile) {
      load(stats.p, {stats.without, stats.listed}, tile);
      weigh(tile, max, stats.p.scale, 1.f);
    });
  }

  Reductions row_stats(const Pass& pass) {
    p_.read(pass.p, {pass.without}, pass.listed);
    Reductions found{{p_.max, p_.mass, p_.argmax}, {}};
    if (pass.with_q) found.p.token = kNone;
    if (pass.listed.ids.data) {
      if (is_finite(p_.max)) found.q.token = draw_from_p(pass, p_.unlisted, p_.max, pass.noise);
    } else if (pass.with_q) {
      Summary q;
      q.read(in_own_order(pass.q));
      found.q = {q.max, q.mass, q.argmax};
    } else if (pass.draws && pass.p.scale != 0.f && is_finite(p_.max)) {
      found.p.token = draw_from_p(pass, p_.masses, p_.max, pass.noise);
    }
    return found;
  }

  Reduction residual(const Pass& pass) const {
    const ScaledRow &p = pass.p, &q = pass.q;
    const int size = greater(p.row.size, q.vocabulary_map.data ? 0 : q.row.size);
    const auto fill = [&](Tile& tile) {
      load(p, {pass.without, pass.listed}, tile);
      apply(pass.cutoff, tile);
      weigh(tile, p.max, p.scale, p.factor);
      Tile taken(tile.first / kTileSize, size);
      if (pass.with_q) load(q, {pass.without}, taken), weigh(taken, q.max, q.scale, q.factor);
      if (!pass.with_q) std::fill_n(taken.values, taken.count, 0.f);
      subtract(tile, taken);
      if (pass.entropy)
        std::transform(tile.values, tile.values + tile.count, tile.values, entropy_term);
    };
    float masses[kStripes];
    double total = 0;
    for (int stripe = 0; stripe < stripe_count(size); ++stripe) {
      masses[stripe] = 0.f;
      if (is_cut_off(pass, stripe)) continue;
      each_tile(stripe, size, [&](Tile& tile) { fill(tile), masses[stripe] += sum(tile); });
      total += masses[stripe];
    }
    return {0.f, float(total), pass.draws ? draw(masses, size, pass.noise, fill) : kNone};
  }

  bool is_cut_off(const Pass& pass, int stripe) const {
    return pass.has_stripe_stats && !pass.cutoff.may_keep_some(stripe, stripes_[stripe].max);
  }

  Edits edits_{};
  Shortlist shortlist_;
  DraftList draft_list_;
  Summary p_;  // of the last kRowStats
  int stripe_count_ = 0;
  StripeStats stripes_[kStripes] = {};
  Amount bins_[KeyRange::kBins];
};

}  // namespace specdec::cpu
