#pragma once

#include "formats/q4_k.h"

namespace overspill::element {

// Q4_K, with 32 bytes of fifth bits before the nibbles. All eight runs share those.
struct Q5K : Quantized {
  static constexpr const char* kName = "Q5_K";
  static constexpr U32 kValues = 256;
  static constexpr U32 kBytes = 176;
  static constexpr U32 kLargestCode = 31;
  static constexpr bool kHasMinimum = true;

  template <typename Lanes>
  static OVERSPILL_ELEMENT Run<Lanes> unpack(const Lanes& group, U32 run) {
    const auto low = Q4K::unpack(group, run, 48);
    const auto codes = [&](U32 half) {
      return low.codes[half] | (Lanes::moved(group.piece(16 + 16 * half), run, 4) & 0x10101010U);
    };
    // GCC would copy whole arrays through memory, at half the speed.
    return {{codes(0), codes(1)}, {low.scales[0]}, {low.minimums[0]}};
  }
};

}  // namespace overspill::element
