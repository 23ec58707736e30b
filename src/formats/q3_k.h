#pragma once

#include "formats/format.h"

namespace overspill::element {

// Three bits for each value, stored plus 4. All eight runs share 32 bytes of high bits, and the low
// pairs follow in Q2_K's order. Each 16 values have a 6-bit scale, stored plus 32, as 8 bytes of
// low nibbles and 4 of high pairs. Last is an fp16 factor for the scales.
struct Q3K : Quantized {
  static constexpr const char* kName = "Q3_K";
  static constexpr U32 kValues = 256;
  static constexpr U32 kBytes = 110;
  static constexpr U32 kLargestCode = 7;
  static constexpr U32 kZero = 4;
  static constexpr bool kHasTwoScales = true;

  template <typename Lanes>
  static OVERSPILL_ELEMENT Run<Lanes> unpack(const Lanes& group, U32 run) {
    const auto codes = [&](U32 half) {
      return (group.piece(32 + run / 4 * 32 + 16 * half) >> run % 4 * 2 & 0x03030303U) |
             (Lanes::moved(group.piece(16 * half), run, 2) & 0x04040404U);
    };
    const auto both = (group.two_bytes(96 + run % 4 * 2) >> run / 4 * 4 & 0x0f0fU) |
                      (group.two_bytes(104 + run % 2 * 2) >> run / 2 * 2 & 0x0303U) << 4;
    const auto factor = group.half(108);
    return {
        {codes(0), codes(1)},
        {factor * Lanes::floats((both & 63U) - 32U), factor * Lanes::floats((both >> 8) - 32U)}};
  }
};

}  // namespace overspill::element
