#pragma once

#include "formats/format.h"

namespace overspill::element {

// Six bits for each value, stored plus 32: 128 bytes of low nibbles and 64 of high pairs. Then
// come a signed scale for each 16 values, and an fp16 factor for those.
//
// Of each four runs, the first and third share 32 bytes of nibbles, as do the other two, and all
// share 32 bytes of pairs.
struct Q6K : Quantized {
  static constexpr const char* kName = "Q6_K";
  static constexpr U32 kValues = 256;
  static constexpr U32 kBytes = 210;
  static constexpr U32 kLargestCode = 63;
  static constexpr U32 kZero = 32;
  static constexpr bool kHasTwoScales = true;

  template <typename Lanes>
  static OVERSPILL_ELEMENT Run<Lanes> unpack(const Lanes& group, U32 run) {
    const auto codes = [&](U32 half) {
      const auto nibbles = group.piece(run / 4 * 64 + run % 2 * 32 + 16 * half);
      const auto pairs = group.piece(128 + run / 4 * 32 + 16 * half);
      return (nibbles >> run / 2 % 2 * 4 & 0x0f0f0f0fU) |
             (Lanes::moved(pairs, run % 4 * 2, 4) & 0x30303030U);
    };
    const auto scale = [&](U32 half) {
      return group.half(208) * Lanes::floats(group.signed_byte(192 + 2 * run + half));
    };
    return {{codes(0), codes(1)}, {scale(0), scale(1)}};
  }
};

}  // namespace overspill::element
