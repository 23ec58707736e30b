#pragma once

#include "formats/q4_0.h"

namespace overspill::element {

// Five bits for each value, stored plus 16. After an fp16 scale come the 32 fifth bits, and then
// the rest as nibbles in Q4_0's order.
struct Q50 : Quantized {
  static constexpr const char* kName = "Q5_0";
  static constexpr U32 kValues = 32;
  static constexpr U32 kBytes = 22;
  static constexpr U32 kLargestCode = 31;
  static constexpr U32 kZero = 16;

  template <typename Lanes, typename Piece = typename Lanes::Piece>
  static OVERSPILL_ELEMENT Array<Piece, 2> codes_at(const Lanes& group, U32 at) {
    const auto fifth_bits = [&](U32 half) {
      const auto bits = group.two_bytes(at + 2 * half);
      // Of four copies that are 7 bits apart, each puts another bit in its place.
      const auto four = [&](U32 i) { return (bits >> 4 * i & 15U) * 0x02040810U; };
      return Piece{four(0), four(1), four(2), four(3)} & 0x10101010U;
    };
    const auto low = Q40::codes_of(group.piece(at + 4));
    return {low[0] | fifth_bits(0), low[1] | fifth_bits(1)};
  }

  template <typename Lanes>
  static OVERSPILL_ELEMENT Run<Lanes> unpack(const Lanes& group, U32 /*run*/) {
    return {codes_at(group, 2), {group.half(0)}};
  }
};

}  // namespace overspill::element
