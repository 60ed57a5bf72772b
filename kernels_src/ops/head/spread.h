// Turns the lists of all ranks into whole rows for an engine, with -inf for the other tokens.
#pragma once

#include "core/launch.h"
#include "core/narrow.h"
#include "core/views.h"

namespace specdec::head {

// An item is a piece of a row.
struct Spread {
  static constexpr int kPiece = 4096;

  const int32_t* lists;  // [ranks, 2, rows, keep]: the ids, and then the bits of the logits
  int ranks, keep;
  int64_t rows;
  Rows out;  // whose rows are contiguous

  SPECDEC_ANYWHERE int pieces() const { return (out.first.size + kPiece - 1) / kPiece; }

  template <class Lanes>
  SPECDEC_INLINE void apply(int64_t item) const {
    const int row = uint32_t(item) / pieces(), first = uint32_t(item) % pieces() * kPiece;
    const Row own = out.at(row, 0);
    const int count = lesser(own.size - first, int(kPiece)), width = own.width();
    char* piece = const_cast<char*>(own.data) + first * width;

    struct alignas(16) Vector {
      uint32_t words[4];
    };
    const uint32_t blank = own.blank() * (width == 2 ? 0x10001u : 1u);
    const int vectors = reinterpret_cast<uintptr_t>(piece) % 16 ? 0 : count * width / 16;
    const int filled = vectors * 16 / width;
    Lanes::each(vectors, [&](int i) {
      reinterpret_cast<Vector*>(piece)[i] = {{blank, blank, blank, blank}};
    });
    Lanes::each(count - filled, [&](int i) { store_narrowed(own, first + filled + i, -INFINITY); });

    const auto load = [&](int i) {
      const int32_t* id = lists + (i / keep * 2 * rows + row) * keep + i % keep;
      return Words{*id, id[rows * keep]};
    };
    Lanes::gather(ranks * keep, load, [&](int, Words entry) {
      if (uint32_t(entry.id - first) < uint32_t(count))
        store_narrowed(own, entry.id, bit_cast<float>(entry.logit));
    });
  }

 private:
  struct Words {
    int32_t id, logit;
  };
};

void run(const Spread& task, int64_t items, const Launch& launch);

}  // namespace specdec::head
