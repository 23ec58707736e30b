#pragma once

#include "formats/scaled.h"

namespace overspill::element {

// A byte is an E4M3 float, which has no infinity. The one plane has a float for each block.
struct Fp8 : Scaled {
  static constexpr const char* kName = "FP8";
  static constexpr U32 kValues = 1;
  static constexpr float kPerHalf = 256;

  // The fp16 bits of a level over kPerHalf, from a code whose sign is extended. Only the NaN's
  // seven ones carry into the exponent's first bit.
  template <typename Codes>
  static OVERSPILL_ELEMENT Codes half_of(Codes code) {
    const Codes bits = code << 7 & 0xbf80;
    return bits | ((bits + 0x80) & 0x4000);
  }

  static OVERSPILL_ELEMENT PlaneLayout layout(U64 rows, U64 columns, Scaling scaling) {
    return {{scaling.blocks_in(rows, columns) * bytes_of(scaling.scale_type)},
            scaling.block_rows()};
  }

  static OVERSPILL_ELEMENT Factor factor(const auto& planes, U32 row, U32 column) {
    const Scaling& scaling = planes.scaling;
    return {planes.number(0, scaling.scale_type, scaling.block_at(row, column, planes.columns))};
  }
};

}  // namespace overspill::element
