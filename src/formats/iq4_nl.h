#pragma once

#include "formats/format.h"

namespace overspill::element {

// An fp16 scale, and then nibbles in Q4_0's order. Each picks one of the levels -127, -104, -83,
// -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89 and 113.
struct Iq4Nl : Quantized {
  static constexpr const char* kName = "IQ4_NL";
  static constexpr U32 kValues = 32;
  static constexpr U32 kBytes = 18;
  static constexpr U32 kZero = 128;
  static constexpr U32 kLargestCode = kZero + 113;

  template <typename Lanes>
  static OVERSPILL_ELEMENT auto codes_at(const Lanes& group, U32 at) {
    return Lanes::look_up(group.piece(at), 0x766a5d4f3f2d1801ULL, 0xf1d9c5b5a6998d81ULL);
  }

  template <typename Lanes>
  static OVERSPILL_ELEMENT Run<Lanes> unpack(const Lanes& group, U32 /*run*/) {
    return {codes_at(group, 2), {group.half(0)}};
  }
};

}  // namespace overspill::element
