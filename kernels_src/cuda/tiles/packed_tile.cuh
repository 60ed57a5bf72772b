// A lane's share of a tile, in registers. This kind and that of cuda/tiles/any_tile.cuh agree on:
//   as_compiled(row)              the same row, with constants for what this kind of tile fixes
//   load(row, tile, first_place)  starts the loads of kCount places, without waiting for them
//   settle(row, tile)             comes before any use
//   keep(places)                  makes the places without a bit impossible
//   mend(mending)                 applies it to every logit
//   [place], at(place), max()     the logits; only `at` takes a place that is not a constant
//   first_place_of(logit)         or kCount and up if there is none
#pragma once

#include <type_traits>

#include "cuda/tiles/packing.h"
#include "cuda/tiles/ragged.cuh"
#include "rules/pass.h"

namespace specdec::cuda {

// Four chains at once hide the latency of `fold`.
template <int kCount, class Value, class Fold>
SPECDEC_INLINE auto fold_values(Value value, Fold fold) {
  if constexpr (kCount == 1) {
    return value(0);
  } else {
    decltype(value(0)) chains[4] = {value(0), value(1), value(2), value(3)};
#pragma unroll
    for (int i = 4; i < kCount; ++i) chains[i % 4] = fold(chains[i % 4], value(i));
    return fold(fold(chains[0], chains[1]), fold(chains[2], chains[3]));
  }
}

template <int kCount, class Value>
SPECDEC_INLINE float sum_values(Value value) {
  return fold_values<kCount>(value, [](float a, float b) { return a + b; });
}

template <int kCount, class Value>
SPECDEC_INLINE float max_values(Value value) {
  return fold_values<kCount>(value, [](float a, float b) { return max_or_nan(a, b); });
}

template <Dtype kDtype>
SPECDEC_INLINE float unpack(uint32_t pair, int which) {
  if constexpr (kDtype == Dtype::kBFloat16) {
    return __uint_as_float(which ? pair & 0xffff0000u : pair << 16);
  } else {
    return from_half(uint16_t(which ? pair >> 16 : pair));
  }
}

// For aligned rows made of whole runs. Words past the end of the row become `blank`.
// With `kSpread`, each run starts at the word of its first place.
template <class T, int kRun, int kCount, bool kSpread = false>
SPECDEC_INLINE void load_vectors(uint32_t* words, const Row& row, int tile, int first_place,
                                 uint32_t blank) {
  constexpr int kPerWord = 4 / sizeof(T), kWords = kRun < 4 * kPerWord ? 2 : 4;
  const int first = token_at<kRun>(tile, lane_id(), first_place);
  const size_t base = __cvta_generic_to_global(row.data) + uint32_t(first * sizeof(T));
  const auto load = [&](int place) {
    uint32_t* w = words + (kSpread ? place : place / kPerWord);
    const size_t at = base + token_at<kRun>(0, 0, place) * sizeof(T);
    if constexpr (kRun > kWords * kPerWord) {
      // A run takes two vectors, which share their sectors, so the second is to find them cached.
      asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                   : "l"(at));
    } else if constexpr (kWords == 4) {
      asm volatile("ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                   : "l"(at));
    } else {
      asm volatile("ld.global.L1::no_allocate.v2.b32 {%0, %1}, [%2];"
                   : "=r"(w[0]), "=r"(w[1])
                   : "l"(at));
    }
  };
  if ((tile + 1) * kTileSize <= row.size) {
#pragma unroll
    for (int place = 0; place < kCount; place += kWords * kPerWord) load(place);
    return;
  }
#pragma unroll
  for (int i = 0; i < (kSpread ? kCount : kCount / kPerWord); ++i) words[i] = blank;
#pragma unroll
  for (int place = 0; place < kCount; place += kWords * kPerWord) {
    if (token_at<kRun>(0, 0, place) < row.size - first) load(place);
  }
}

// `Mending::apply` for logits as they are stored. With a loop for each case, it needs no register.
template <Dtype kDtype, int kWords>
SPECDEC_INLINE void mend_words(uint32_t (&words)[kWords], Mending mending) {
  constexpr bool kPairs = kDtype != Dtype::kFloat32;
  const uint32_t blank = Row{nullptr, 0, 0, kDtype, false}.blank() * (kPairs ? 0x10001u : 1u);
  if (mending.has_infinity()) {
    const uint32_t infinity = blank & (kPairs ? 0x7fff7fffu : 0x7fffffffu);
#pragma unroll
    for (uint32_t& word : words)
      word = kPairs ? blank & __vcmpne2(word, infinity) : word == infinity ? 0 : blank;
    return;
  }
#pragma unroll
  for (uint32_t& word : words) {
    const uint32_t stored = word;
    if constexpr (kDtype == Dtype::kBFloat16) {
      asm("max.bf16x2 %0, %1, %2;" : "=r"(word) : "r"(stored), "r"(blank));
    } else if constexpr (kDtype == Dtype::kFloat16) {
      asm("max.f16x2 %0, %1, %2;" : "=r"(word) : "r"(stored), "r"(blank));
    } else {
      word = __float_as_uint(fmaxf(__uint_as_float(stored), -INFINITY));
    }
  }
}

// words[index], without moving them out of the registers.
template <int kCount>
SPECDEC_INLINE uint32_t select_word(const uint32_t* words, int index) {
  if constexpr (kCount == 1) {
    return words[0];
  } else {
    const uint32_t low = select_word<kCount / 2>(words, index),
                   high = select_word<kCount / 2>(words + kCount / 2, index);
    return index & kCount / 2 ? high : low;
  }
}

template <class Tile>
SPECDEC_INLINE int scan_for(const Tile& tile, float logit) {
  int places[4] = {Tile::kCount, Tile::kCount, Tile::kCount, Tile::kCount};
#pragma unroll
  for (int place = Tile::kCount - 1; place >= 0; --place) {
    if (tile[place] == logit) places[place % 4] = place;
  }
  return min(min(places[0], places[1]), min(places[2], places[3]));
}

// For adjacent logits of one dtype, the usual case. 16-bit ones stay packed, so two tiles fit, and
// only their rows may be ragged.
template <Dtype kDtype, bool kRagged, int kRun = kRunSize, int kPlaces = kLaneSize>
class PackedTile {
 public:
  static constexpr bool kTwoFit = kDtype != Dtype::kFloat32, kAnyRow = false, kIsAligned = !kRagged;
  static_assert(kTwoFit || !kRagged);
  using Half =
      PackedTile<kDtype, kRagged, kRun, kTwoFit ? kLaneSize : kLaneSize / 2>;  // what fits twice
  static constexpr int kCount = kPlaces;

  SPECDEC_INLINE static Row as_compiled(const Row& row) {
    return {row.data, width_of(kDtype), row.size, kDtype, false};
  }

  SPECDEC_INLINE void load(Row row, int tile, int first_place = 0) {
    if constexpr (kRagged) {
      const Ragged<kRun> ragged(row, tile, blank());
      edge_ = ragged.load_edge(), row = ragged.whole_vectors();
    }
    using Stored = std::conditional_t<kTwoFit, uint16_t, uint32_t>;
    load_vectors<Stored, kRun, kCount>(words_, row, tile, first_place, blank());
  }

  SPECDEC_INLINE void settle(const Row& row, int tile) {
    if constexpr (kRagged) Ragged<kRun>(row, tile, blank()).settle(words_, edge_);
  }

  SPECDEC_INLINE void keep(uint32_t places) {
    if constexpr (kTwoFit) {
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) {
        // Moves the pair's two bits to the signs of their bytes, which `prmt` can spread over a
        // half.
        const int byte = i / 4, bit = i % 4 * 2;
        uint32_t kept;
        asm("prmt.b32 %0, %1, %2, %3;"
            : "=r"(kept)
            : "r"(places << 7 - bit), "r"(places << 6 - bit), "r"(0xcc88 + byte * 0x1111));
        words_[i] = words_[i] & kept | blank() & ~kept;
      }
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) words_[i] = places >> i & 1 ? words_[i] : blank();
    }
  }

  SPECDEC_INLINE void mend(Mending mending) { mend_words<kDtype>(words_, mending); }

  SPECDEC_INLINE int first_place_of(float logit) const {
#if __CUDA_ARCH__ >= 900
    if constexpr (kTwoFit) {
      uint32_t wanted;
      if constexpr (kDtype == Dtype::kBFloat16) {
        wanted = __byte_perm(__float_as_uint(logit), 0, 0x3232);
      } else {
        asm("cvt.rn.f16x2.f32 %0, %1, %1;" : "=r"(wanted) : "f"(logit));
      }
      // Bit i is set if place 2 i matches, and bit 16 + i if place 2 i + 1 does.
      const uint32_t found = fold_values<kCount / 2>(
          [&](int i) { return equal_halves(words_[i], wanted) & 0x10001u << i; },
          [](uint32_t a, uint32_t b) { return a | b; });
      const int pair = __clz(__brev(found | found >> 16));
      return 2 * pair + !(found >> (pair & 15) & 1);
    }
#endif
    return scan_for(*this, logit);
  }

  SPECDEC_INLINE float operator[](int place) const {
    if constexpr (kTwoFit) return unpack<kDtype>(words_[place / 2], place % 2);
    if constexpr (!kTwoFit) return __uint_as_float(words_[place]);
  }

  SPECDEC_INLINE float at(int place) const {
    if constexpr (kTwoFit)
      return unpack<kDtype>(select_word<kCount / 2>(words_, place >> 1), place & 1);
    if constexpr (!kTwoFit) return __uint_as_float(select_word<kCount>(words_, place));
  }

  SPECDEC_INLINE float max() const {
    if constexpr (kTwoFit) {
      const uint32_t pair =
          fold_values<kCount / 2>([&](int i) { return words_[i]; }, larger_halves);
      return max_or_nan(unpack<kDtype>(pair, 0), unpack<kDtype>(pair, 1));
    } else {
      return max_values<kCount>([&](int place) { return (*this)[place]; });
    }
  }

 private:
  // A word of impossible logits.
  SPECDEC_INLINE static uint32_t blank() {
    return Row{nullptr, 0, 0, kDtype, false}.blank() * (kTwoFit ? 0x10001u : 1u);
  }

  SPECDEC_INLINE static uint32_t equal_halves(uint32_t a, uint32_t b) {
    uint32_t mask;
    if constexpr (kDtype == Dtype::kBFloat16) {
      asm("set.eq.u32.bf16x2 %0, %1, %2;" : "=r"(mask) : "r"(a), "r"(b));
    } else {
      asm("set.eq.u32.f16x2 %0, %1, %2;" : "=r"(mask) : "r"(a), "r"(b));
    }
    return mask;
  }

  SPECDEC_INLINE static uint32_t larger_halves(uint32_t a, uint32_t b) {
    uint32_t larger;
    if constexpr (kDtype == Dtype::kBFloat16) {
      asm("max.NaN.bf16x2 %0, %1, %2;" : "=r"(larger) : "r"(a), "r"(b));
    } else {
      asm("max.NaN.f16x2 %0, %1, %2;" : "=r"(larger) : "r"(a), "r"(b));
    }
    return larger;
  }

 protected:
  uint32_t words_[kTwoFit ? kCount / 2 : kCount], edge_;
};

// Starts a tile on its way into the L2 cache.
SPECDEC_INLINE void prefetch_tile(const Row& row, int tile) {
  const int token = tile * kTileSize + lane_id() * kLaneSize;
  const size_t at = __cvta_generic_to_global(row.data + token * row.step);
  if (token < row.size) asm volatile("prefetch.global.L2 [%0];" ::"l"(at));
}

// The same in one instruction where there is one, for a row of adjacent logits.
SPECDEC_INLINE void prefetch_in_bulk(const Row& row, int tile) {
#if __CUDA_ARCH__ >= 900
  const size_t start = __cvta_generic_to_global(row.data);
  const int step = row.step, first = -uint32_t(start) % 16 + tile * kTileSize * step;
  const int bytes = min(kTileSize * step, (row.size * step - first) & -16);
  if (bytes > 0 && lane_id() == 0)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start + first), "r"(bytes));
#else
  prefetch_tile(row, tile);
#endif
}

}  // namespace specdec::cuda
