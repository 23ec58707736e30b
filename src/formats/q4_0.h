#pragma once

#include "formats/format.h"

namespace overspill::element {

// An fp16 scale, and then a nibble for each value, stored plus 8. The low nibbles are the first 16.
struct Q40 : Quantized {
  static constexpr const char* kName = "Q4_0";
  static constexpr U32 kValues = 32;
  static constexpr U32 kBytes = 18;
  static constexpr U32 kLargestCode = 15;
  static constexpr U32 kZero = 8;

  template <typename Piece>
  static OVERSPILL_ELEMENT Array<Piece, 2> codes_of(const Piece& nibbles) {
    return {nibbles & 0x0f0f0f0fU, nibbles >> 4 & 0x0f0f0f0fU};
  }

  template <typename Lanes>
  static OVERSPILL_ELEMENT Run<Lanes> unpack(const Lanes& group, U32 /*run*/) {
    return {codes_of(group.piece(2)), {group.half(0)}};
  }
};

}  // namespace overspill::element
