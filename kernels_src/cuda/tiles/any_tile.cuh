// The kind of tile for a row of any dtype, stride and alignment. cuda/tiles/packed_tile.cuh has the
// interface.
#pragma once

#include "cuda/tiles/packed_tile.cuh"

namespace specdec::cuda {

template <int kRun = kRunSize, int kPlaces = kLaneSize>
class AnyTile {
 public:
  static constexpr bool kTwoFit = false, kAnyRow = true, kIsAligned = false;
  using Half = AnyTile<kRun, kLaneSize / 2>;
  static constexpr int kCount = kPlaces;

  SPECDEC_INLINE static Row as_compiled(const Row& row) { return row; }

  SPECDEC_INLINE void load(const Row& row, int tile, int first_place = 0) {
    const bool inside = (tile + 1) * kTileSize <= row.size, dense = row.step == row.width();
    const uint32_t address = reinterpret_cast<uintptr_t>(row.data);
    const bool vectors = dense && address % 16 == 0 && (inside || row.size % kRun == 0);
    // Left undefined, unused words would pin their registers for the whole kernel.
    *this = {};
    pairs_ = kAsLoaded;
    if (row.width() == 4) {
      if (vectors)
        return load_vectors<uint32_t, kRun, kCount>(words_, row, tile, first_place, row.blank());
      if (dense && inside) return load_words<uint32_t>(row, tile, first_place, false);
      return load_scalars<uint32_t>(row, tile, first_place);
    }
    if (vectors) {
      load_vectors<uint16_t, kRun, kCount, true>(words_, row, tile, first_place,
                                                 row.blank() * 0x10001u);
    } else if (dense && inside) {
      if (address % 4) pairs_ = kShifted;
      load_words<uint16_t>(row, tile, first_place, address % 4);
    } else {
      load_scalars<uint16_t>(row, tile, first_place);
      pack_pairs();
    }
  }

  // Instead of `load`, for a row that numbers its tokens differently.
  SPECDEC_INLINE void gather(const Row& row, const DraftVocabularyMap& places, int tile,
                             int first_place) {
    const int first = token_at<kRun>(tile, lane_id(), first_place);
#pragma unroll
    for (int i = 0; i < kCount; ++i) words_[i] = places.of(first + token_at<kRun>(0, 0, i));
#pragma unroll
    for (uint32_t& word : words_) word = row.load(word);
    pairs_ = kAsLoaded;
    if (row.width() == 2) pack_pairs();
  }

  SPECDEC_INLINE void keep(uint32_t places) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (!(places >> i & 1)) words_[i] = __float_as_uint(-INFINITY);
    }
  }

  SPECDEC_INLINE void mend(Mending mending) { mend_words<Dtype::kFloat32>(words_, mending); }

  SPECDEC_INLINE int first_place_of(float logit) const { return scan_for(*this, logit); }

  SPECDEC_INLINE void settle(const Row& row, int) {
    if (row.dtype == Dtype::kBFloat16) widen<Dtype::kBFloat16>();
    if (row.dtype == Dtype::kFloat16) widen<Dtype::kFloat16>();
    if (row.holds_probabilities) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) words_[i] = __float_as_uint(log_of_two((*this)[i]));
    }
  }

  SPECDEC_INLINE float operator[](int place) const { return __uint_as_float(words_[place]); }

  SPECDEC_INLINE float at(int place) const {
    return __uint_as_float(select_word<kCount>(words_, place));
  }

  SPECDEC_INLINE float max() const {
    return max_values<kCount>([&](int place) { return (*this)[place]; });
  }

 private:
  // Until they are settled, a run's 16-bit logits fill the first of its words. These are the bytes
  // of two adjacent words that make a pair.
  static constexpr uint32_t kAsLoaded = 0x3210, kShifted = 0x5432;

  SPECDEC_INLINE void pack_pairs() {
#pragma unroll
    for (int i = 0; i < kCount; i += 2)
      words_[i - i % kRun / 2] = __byte_perm(words_[i], words_[i + 1], 0x5410);
  }

  template <Dtype kDtype>
  SPECDEC_INLINE void widen() {
#pragma unroll
    for (int run = 0; run < kCount; run += kRun) {
      uint32_t pairs[kRun / 2];
#pragma unroll
      for (int i = 0; i < kRun / 2; ++i)
        pairs[i] = __byte_perm(words_[run + i], words_[run + i + 1], pairs_);
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        words_[run + i] = __float_as_uint(unpack<kDtype>(pairs[i / 2], i % 2));
    }
  }

  // For a whole tile of adjacent logits. A `shifted` run starts in the middle of a word, and takes
  // half of one more. The logit before the first run is in the same word, so it can be read.
  template <class T>
  SPECDEC_INLINE void load_words(const Row& row, int tile, int first_place, bool shifted) {
    constexpr int kWords = kRun * sizeof(T) / 4;
    const int first = token_at<kRun>(tile, lane_id(), first_place);
    const size_t base = __cvta_generic_to_global(row.data + first * sizeof(T)) & ~size_t(3);
#pragma unroll
    for (int run = 0; run < kCount; run += kRun) {
      const size_t at = base + token_at<kRun>(0, 0, run) * sizeof(T);
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        asm volatile("ld.global.b32 %0, [%1];" : "=r"(words_[run + i]) : "l"(at + 4 * i));
      }
      if constexpr (sizeof(T) == 2) {
        if (shifted)
          asm volatile("ld.global.u16 %0, [%1];"
                       : "=r"(words_[run + kWords])
                       : "l"(at + 4 * kWords));
      }
    }
  }

  template <class T>
  SPECDEC_INLINE void load_scalars(const Row& row, int tile, int first_place) {
    const int first = token_at<kRun>(tile, lane_id(), first_place), left = row.size - first;
    const int64_t step = row.step, leap = (kRun * kLanes - kRun + 1) * step;
    const uint32_t blank = row.blank();
    size_t at = __cvta_generic_to_global(row.data + first * step);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      words_[i] = blank;
      if constexpr (sizeof(T) == 4) {
        asm volatile("{ .reg .pred p; setp.lt.s32 p, %1, %2; @p ld.global.b32 %0, [%3]; }"
                     : "+r"(words_[i])
                     : "r"(token_at<kRun>(0, 0, i)), "r"(left), "l"(at));
      } else {
        asm volatile("{ .reg .pred p; setp.lt.s32 p, %1, %2; @p ld.global.u16 %0, [%3]; }"
                     : "+r"(words_[i])
                     : "r"(token_at<kRun>(0, 0, i)), "r"(left), "l"(at));
      }
      at += (i + 1) % kRun ? step : leap;
    }
  }

  uint32_t words_[kCount];
  uint32_t pairs_;
};

template <Packing kPacking, int kRun = kRunSize>
using TileFor = std::conditional_t<
    kPacking == Packing::kAnyRow, AnyTile<kRun>,
    PackedTile<dtype_of(kPacking),
               kPacking == Packing::kRaggedBFloat16 || kPacking == Packing::kRaggedFloat16, kRun>>;

}  // namespace specdec::cuda
