#pragma once

#include "formats/scaled.h"

namespace overspill::element {

// compressed-tensors' integers, stored plus 8. The first plane has a float for each block of a row.
// If there are zero points, the second has a word for each block of eight rows, with a nibble for
// each row.
struct Int4 : Scaled {
  static constexpr const char* kName = "INT4";

  static OVERSPILL_ELEMENT float level(U32 code) { return static_cast<float>(code); }

  static OVERSPILL_ELEMENT PlaneLayout layout(U64 rows, U64 columns, Scaling scaling) {
    const U64 scales = scaling.blocks_in(rows, columns) * bytes_of(scaling.scale_type);
    if (!scaling.is_extended) return {{scales}, scaling.block_rows()};
    return {{scales, 4 * scaling.blocks_in((rows + 7) / 8, columns)}, 8 * scaling.block_rows()};
  }

  static OVERSPILL_ELEMENT Factor factor(const auto& planes, U32 row, U32 column) {
    const Scaling& scaling = planes.scaling;
    const auto block = [&](U32 of) { return scaling.block_at(of, column, planes.columns); };
    const float scale = planes.number(0, scaling.scale_type, block(row));
    if (!scaling.is_extended) return {scale, 8};
    return {scale, level(planes.byte(1, 4 * block(row / 8) + row % 8 / 2) >> row % 2 * 4 & 15U)};
  }
};

}  // namespace overspill::element
