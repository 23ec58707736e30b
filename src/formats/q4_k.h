#pragma once

#include "formats/format.h"

namespace overspill::element {

// Eight runs of 32 values, each a nibble times its run's scale, less its run's minimum. First come
// two fp16 factors, for the scales and the minimums, and then those as 6-bit numbers in 12 bytes.
// Two runs share 32 bytes, of which the earlier has the low nibbles.
struct Q4K : Quantized {
  static constexpr const char* kName = "Q4_K";
  static constexpr U32 kValues = 256;
  static constexpr U32 kBytes = 144;
  static constexpr U32 kLargestCode = 15;
  static constexpr bool kHasMinimum = true;

  // The last four runs have their low bits in `nibbles`, and their high bits on top of the first
  // four.
  template <typename Words>
  static OVERSPILL_ELEMENT Words six_bits(Words first, Words nibbles, U32 run) {
    const Words last = (nibbles & 0x0f0f0f0fU) | (first >> 2 & 0x30303030U);
    return (run < 4 ? first : last) >> run % 4 * 8 & 63U;
  }

  template <typename Lanes>
  static OVERSPILL_ELEMENT Run<Lanes> unpack(const Lanes& group, U32 run, U32 codes_at = 16) {
    const auto codes = [&](U32 half) {
      return group.piece(codes_at + run / 2 * 32 + 16 * half) >> run % 2 * 4 & 0x0f0f0f0fU;
    };
    const auto nibbles = group.word(12);
    return {{codes(0), codes(1)},
            {group.half(0) * Lanes::floats(six_bits(group.word(4), nibbles, run))},
            {group.half(2) * Lanes::floats(six_bits(group.word(8), nibbles >> 4, run))}};
  }
};

}  // namespace overspill::element
