#pragma once

#include "formats/q4_0.h"

namespace overspill::element {

// An fp16 scale, an fp16 number that is added to each value, and then nibbles in Q4_0's order.
struct Q41 : Quantized {
  static constexpr const char* kName = "Q4_1";
  static constexpr U32 kValues = 32;
  static constexpr U32 kBytes = 20;
  static constexpr U32 kLargestCode = 15;
  static constexpr bool kHasMinimum = true;

  template <typename Lanes>
  static OVERSPILL_ELEMENT Run<Lanes> unpack(const Lanes& group, U32 /*run*/) {
    return {Q40::codes_of(group.piece(4)), {group.half(0)}, {-group.half(2)}};
  }
};

}  // namespace overspill::element
