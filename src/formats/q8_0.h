#pragma once

#include "formats/format.h"

namespace overspill::element {

// An fp16 scale, and then a signed byte for each value.
struct Q8 : Quantized {
  static constexpr const char* kName = "Q8_0";
  static constexpr U32 kValues = 32;
  static constexpr U32 kBytes = 34;
  static constexpr U32 kLargestCode = 255;
  static constexpr U32 kZero = 128;

  template <typename Lanes>
  static OVERSPILL_ELEMENT Run<Lanes> unpack(const Lanes& group, U32 /*run*/) {
    return {{group.piece(2) ^ 0x80808080U, group.piece(18) ^ 0x80808080U}, {group.half(0)}};
  }
};

}  // namespace overspill::element
