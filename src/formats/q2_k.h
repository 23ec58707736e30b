#pragma once

#include "formats/format.h"

namespace overspill::element {

// Each 16 values have a byte, with their scale in its low nibble and their minimum in the high one.
// Then come two bits for each value, and fp16 factors for the scales and the minimums. Four runs
// share 32 bytes, of which the earliest has the lowest bits.
struct Q2K : Quantized {
  static constexpr const char* kName = "Q2_K";
  static constexpr U32 kValues = 256;
  static constexpr U32 kBytes = 84;
  static constexpr U32 kLargestCode = 12;
  static constexpr bool kHasMinimum = true;
  static constexpr bool kHasTwoScales = true;

  template <typename Lanes>
  static OVERSPILL_ELEMENT Run<Lanes> unpack(const Lanes& group, U32 run) {
    // An odd run's codes are four times their bits, and its scales a quarter, which saves shifts.
    const auto codes = [&](U32 half) {
      return group.piece(16 + run / 4 * 32 + 16 * half) >> (run & 2) * 2 & 0x03030303U
                                                                               << run % 2 * 2;
    };
    const auto bytes = group.two_bytes(2 * run);
    const auto nibble = [&](U32 i) { return Lanes::floats(bytes >> 4 * i & 15U); };
    const auto scale = group.half(80) * (run % 2 == 0 ? 1 : 0.25F);
    const auto minimum = group.half(82);
    return {{codes(0), codes(1)},
            {scale * nibble(0), scale * nibble(2)},
            {minimum * nibble(1), minimum * nibble(3)}};
  }
};

}  // namespace overspill::element
