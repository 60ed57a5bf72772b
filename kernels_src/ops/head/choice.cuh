// Finds the lowest keys among many, with all the threads of a block.
//
// Latency is all that counts here, and an instruction that every warp runs takes eight cycles. So
// most work is left to the few warps that have a use for it.
#pragma once

#include "cuda/warp/block.cuh"
#include "ops/head/key.h"

namespace specdec::head {

using namespace cuda;

constexpr int kChoosingThreads = 512;

// Calls `action(i, rank)` for each of some distinct keys. Four threads count for each.
template <class KeyAt, class Action>
SPECDEC_INLINE void each_rank(int count, KeyAt key_at, Action action) {
  constexpr int kShare = 4, kOfAWarp = kLanes / kShare;
#pragma unroll 1
  for (int first = threadIdx.x / kLanes * kOfAWarp; first < count;
       first += kChoosingThreads / kShare) {
    const int i = first + lane_id() / kShare;
    const Key own = key_at(min(i, count - 1));
    int rank = 0;
#pragma unroll 4
    for (int other = lane_id() % kShare; other < count; other += kShare)
      rank += key_at(other) < own;
    rank += __shfl_xor_sync(kAllLanes, rank, 1);
    rank += __shfl_xor_sync(kAllLanes, rank, 2);
    if (i < count && lane_id() % kShare == 0) action(i, rank);
  }
}

// It lives in shared memory. `keys(action)` calls the action with this thread's share of some keys.
class Choice {
 public:
  Key chosen[kLongestList];  // in order

  // Comes first, and before a barrier.
  SPECDEC_INLINE void clear() {
    if (threadIdx.x < kDigits) counts_[threadIdx.x] = 0;
    if (threadIdx.x < 3) lengths_[threadIdx.x] = 0;
  }

  // Chooses a row's best scores, and returns how many. They lie in the tiles with the best maxima,
  // so only those tiles' scores are read.
  SPECDEC_INLINE int choose(const HeadArgs& args, int64_t row) {
    const int wanted = args.out.rescored, tiles = args.copy.tiles;
    const uint16_t* depths = args.tile_depths + row * tiles;
    const auto of_tiles = [&](auto action) {
      constexpr int kAtOnce = 4;
#pragma unroll 1
      for (int first = threadIdx.x; first < tiles; first += kAtOnce * kChoosingThreads) {
        uint32_t own[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i)
          own[i] = depths[min(first + i * kChoosingThreads, tiles - 1)];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const int tile = first + i * kChoosingThreads;
          if (tile < tiles) action(own[i] << 16 | tile);
        }
      }
    };
    const uint32_t limit = limit_for<uint32_t>(32, wanted, wanted + wanted / 2, of_tiles);
    const int listed =
        list(of_tiles, [&](uint32_t key) { return key <= limit; }, tiles_, lengths_[0]);

    const uint16_t* scores = args.scores + row * tiles * kTileTokens;
    return choose_among(wanted, [&](auto action) {
      constexpr int kPart = 16, kParts = kTileTokens / kPart;
#pragma unroll 1
      for (int part = threadIdx.x; part < listed * kParts; part += kChoosingThreads) {
        const int first = (tiles_[part / kParts] & 0xffff) * kTileTokens + part % kParts * kPart;
        for (uint32_t places = places_up_to(limit, scores + first); places; places &= places - 1) {
          const int token = first + __ffs(places) - 1;
          if (token < args.copy.size)
            action(Key::of(Key::depths_of(scores[token]) & 0xffff, token).bits);
        }
      }
    });
  }

  // Fills in `chosen` from the bits of some keys of scores, and returns its length.
  template <class Keys>
  SPECDEC_INLINE int choose_among(int wanted, Keys keys) {
    // Ranking takes time by the square of the count.
    const int most = wanted + 64;
    int count = list(keys, [](uint64_t) { return true; }, listed_, lengths_[1]);
    if (count > most) {
      const auto fewer = [&](auto action) {
        if (count > kRoom) return keys(action);
        if (threadIdx.x < count) action(listed_[threadIdx.x]);
      };
      const uint64_t limit = limit_for<uint64_t>(16 + Key::kTokenBits, wanted, most, fewer);
      count = list(fewer, [&](uint64_t key) { return key <= limit; }, fewer_, lengths_[2]);
    }
    const uint64_t* found = lengths_[2] ? fewer_ : listed_;
    each_rank(
        count, [&](int i) { return Key{found[i]}; },
        [&](int i, int rank) {
          if (rank < wanted) chosen[rank] = {found[i]};
        });
    __syncthreads();
    return min(count, wanted);
  }

 private:
  static constexpr int kRoom = kChoosingThreads, kDigits = 256;

  // A bit for each of 16 scores whose depth is at most that in the high half of `limit`.
  SPECDEC_INLINE static uint32_t places_up_to(uint32_t limit, const uint16_t* scores) {
    struct alignas(16) Pairs {
      uint32_t words[8];
    };
    const Pairs own = *reinterpret_cast<const Pairs*>(scores);
    uint32_t places = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t depths = Key::depths_of(own.words[i]);
      if (depths << 16 <= (limit | 0xffff)) places |= 1 << 2 * i;
      if (depths <= (limit | 0xffff)) places |= 2 << 2 * i;
    }
    return places;
  }

  // A radix select over keys of that many bits. From `wanted` to `most` of them are at most what it
  // returns, or else all.
  template <class Bits, class Keys>
  SPECDEC_INLINE Bits limit_for(int shift, int wanted, int most, Keys keys) {
    Bits prefix = 0;
#pragma unroll 1
    for (int before = 0;; before = cut_.before) {
      shift -= 8;
      keys([&](Bits key) {
        if (const Bits digit = (key ^ prefix) >> shift; digit < kDigits)
          atomicAdd(&counts_[digit], 1);
      });
      __syncthreads();
      if (threadIdx.x < kLanes) find_cut(before, wanted);
      __syncthreads();
      prefix |= Bits(cut_.digit) << shift;
      if (cut_.through <= most || shift == 0) return prefix | (Bits(1) << shift) - 1;
    }
  }

  // By one warp. Finds the digit at which the count reaches `wanted`, and clears the counts.
  SPECDEC_INLINE void find_cut(int before, int wanted) {
    constexpr int kOwn = kDigits / kLanes;
    struct alignas(16) Counts {
      int of[kOwn];
    };
    Counts& stored = reinterpret_cast<Counts*>(counts_)[lane_id()];
    Counts through = stored;
    stored = {};
#pragma unroll
    for (int i = 1; i < kOwn; ++i) through.of[i] += through.of[i - 1];
    int end = through.of[kOwn - 1];
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
      const int lower = __shfl_up_sync(kAllLanes, end, distance);
      if (lane_id() >= distance) end += lower;
    }
    const int start = before + end - through.of[kOwn - 1];
    Cut cut{lane_id() * kOwn, start, start + through.of[0]};
#pragma unroll
    for (int i = 1; i < kOwn; ++i) {
      if (start + through.of[i - 1] < wanted)
        cut = {lane_id() * kOwn + i, start + through.of[i - 1], start + through.of[i]};
    }
    if (start < wanted && (cut.through >= wanted || lane_id() == kLanes - 1)) cut_ = cut;
  }

  // Returns how many keys pass. They are listed in any order, as far as there is room.
  template <class Keys, class Test, class Bits>
  SPECDEC_INLINE static int list(Keys keys, Test passes, Bits* into, int& length) {
    keys([&](Bits key) {
      if (!passes(key)) return;
      if (const int place = atomicAdd(&length, 1); place < kRoom) into[place] = key;
    });
    __syncthreads();
    return length;
  }

  struct Cut {
    int digit, before, through;
  };

  uint64_t listed_[kRoom], fewer_[kRoom];
  uint32_t tiles_[kRoom];  // each one's depth, and then its number
  alignas(16) int counts_[kDigits];
  int lengths_[3];  // of `tiles_`, `listed_` and `fewer_`
  Cut cut_;
};

}  // namespace specdec::head
