#pragma once

#include "formats/fp8.h"

namespace overspill::element {

// A nibble is a sign and one of 0, 0.5, 1, 1.5, 2, 3, 4 and 6. The first plane has an E4M3 scale
// for each block, which is divided by the second plane's one float.
struct Nvfp4 : Scaled {
  static constexpr const char* kName = "NVFP4";
  static constexpr bool kHasSignBit = true;
  static constexpr bool kHasByteScales = true;

  static OVERSPILL_ELEMENT float level(U32 code) {
    const U32 doubled = 0xc8643210U >> code % 8 * 4 & 15U;
    return static_cast<float>(doubled) * (code < 8 ? 0.5F : -0.5F);
  }

  static OVERSPILL_ELEMENT PlaneLayout layout(U64 rows, U64 columns, Scaling scaling) {
    return {{scaling.blocks_in(rows, columns), 4}, scaling.block_rows()};
  }

  static OVERSPILL_ELEMENT U32 scale_code(const auto& planes, U32 row, U32 column) {
    return planes.byte(0, planes.scaling.block_at(row, column, planes.columns));
  }
  static OVERSPILL_ELEMENT Factor factor_of(const auto& planes, U32 code) {
    return {planes.fp8_level(code) / planes.number(1, FloatType::kFloat32, 0)};
  }
  static OVERSPILL_ELEMENT Factor factor(const auto& planes, U32 row, U32 column) {
    return factor_of(planes, scale_code(planes, row, column));
  }
};

}  // namespace overspill::element
