#pragma once

#include "formats/q5_0.h"

namespace overspill::element {

// An fp16 scale, an fp16 number that is added to each value, and then five bits in Q5_0's order.
struct Q51 : Quantized {
  static constexpr const char* kName = "Q5_1";
  static constexpr U32 kValues = 32;
  static constexpr U32 kBytes = 24;
  static constexpr U32 kLargestCode = 31;
  static constexpr bool kHasMinimum = true;

  template <typename Lanes>
  static OVERSPILL_ELEMENT Run<Lanes> unpack(const Lanes& group, U32 /*run*/) {
    return {Q50::codes_at(group, 4), {group.half(0)}, {-group.half(2)}};
  }
};

}  // namespace overspill::element
